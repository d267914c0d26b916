# 32-bit weights; the forward pass under fp16 autocast, with a loss scale.
name: fp16
