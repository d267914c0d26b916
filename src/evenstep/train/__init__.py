"""Trains a run: `Run` sets up a `Trainer`, which calls the task and the callbacks."""
