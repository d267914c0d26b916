"""The run folder on disk: its lock, its metrics and its result. No torch."""
