# The share of the descent that is left, raised to a power.
name: polynomial
