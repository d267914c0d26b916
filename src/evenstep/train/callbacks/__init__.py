"""`Callback`, and the built-in ones. `Run` chooses which of them a run has."""
