"""Imports other trainers' config files as experiments. Start reading at `conversion.py`."""
