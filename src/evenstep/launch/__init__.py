"""From jobs to running processes: ranks, signals, the local queue and Slurm."""
