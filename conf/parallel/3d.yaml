# A preset: fsdp with both `fsdp_tensor` and `fsdp_pipeline`.
name: fsdp
tensor: 2
sequence: true
pipeline: 2
