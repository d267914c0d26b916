# A preset: fsdp with a pipeline over 2 devices.
name: fsdp
pipeline: 2
