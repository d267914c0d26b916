# GPUs, or an error if there are none.
name: gpu
