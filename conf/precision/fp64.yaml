# 64-bit weights and arithmetic.
name: fp64
