# A torch Optimizer class. Keys other than Evenstep's own are its arguments.
_target_: ???
