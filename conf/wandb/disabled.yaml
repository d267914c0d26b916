# No W&B.
mode: disabled
