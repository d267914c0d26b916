# 32-bit weights; matrix products and convolutions in TF32 on GPUs that have it.
name: tf32
