"""Compares runs from their folders alone, with no torch and no network. Start at `writing.py`."""
