"""Loggers: the console, log.txt, W&B and TensorBoard. None of them may end a run."""
