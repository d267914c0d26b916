"""Using a trained model, given only its run folder."""
