# The share of the run that is left, raised to a power.
name: polynomial
