# A function f(step, steps) that returns a share of the peak rate. Keys other than Evenstep's own are its arguments.
_target_: ???
