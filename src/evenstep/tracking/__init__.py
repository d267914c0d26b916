"""Mirrors of the record: the console, log.txt and W&B. None of them may end a run."""
