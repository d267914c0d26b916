# A preset: fsdp with tensor and sequence parallel over 2 devices.
name: fsdp
tensor: 2
sequence: true
