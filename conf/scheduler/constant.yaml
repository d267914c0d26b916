# The peak rate throughout, after any warm-up.
name: constant
