# Files in the run's wandb folder, to be uploaded later.
mode: offline
