"""Callbacks: the public type, the built-in ones, and the running of users' own."""
