# 32-bit weights and arithmetic.
name: fp32
