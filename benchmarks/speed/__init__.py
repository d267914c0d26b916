"""Evenstep against a bare loop and its peers, as ratios of interleaved runs."""
