# Weights, gradients and optimizer state sharded over all data-parallel devices.
name: fsdp
