"""Decides which points a sweep has, from its file, its grid and its search."""
