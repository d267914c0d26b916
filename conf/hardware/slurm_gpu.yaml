# Slurm jobs with one task for each GPU.
name: slurm_gpu
