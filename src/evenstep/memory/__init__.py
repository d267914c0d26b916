"""Estimates of memory: one traced pass of the plain model, and arithmetic for each layout."""
