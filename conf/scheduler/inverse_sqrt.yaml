# The inverse square root of the step.
name: inverse_sqrt
