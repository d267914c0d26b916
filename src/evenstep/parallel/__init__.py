"""Parallel layouts. Each technique is a module that is applied to a plain model."""
