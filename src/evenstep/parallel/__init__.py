"""Parallel layouts, with a file for each technique. Start reading at `parallelize.py`."""
