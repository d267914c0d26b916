# A preset: fsdp with the experts spread over 2 devices.
name: fsdp
expert: 2
