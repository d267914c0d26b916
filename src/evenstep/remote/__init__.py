"""Copies of a run in an fsspec store and on the Hugging Face Hub. Neither may end a run."""
