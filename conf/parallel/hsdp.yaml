# As fsdp within groups of `parallel.shard_size` devices, each group with a copy of its own.
name: hsdp
