# The CPU. Each of hardware.devices is a process.
name: cpu
