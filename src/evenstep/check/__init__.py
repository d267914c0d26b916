"""`evenstep check`: a few real steps of one experiment on many layouts."""
