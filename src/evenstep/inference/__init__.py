"""Prediction and export with a trained model, given only its run folder."""
