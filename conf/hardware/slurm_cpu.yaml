# Slurm jobs on CPUs. Each of hardware.devices is a task.
name: slurm_cpu
