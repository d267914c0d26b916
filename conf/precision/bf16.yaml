# 32-bit weights; the forward pass under bf16 autocast.
name: bf16
