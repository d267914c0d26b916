"""Layouts. Each is a small module that is applied to a plain model; see `arrangement.py`."""
