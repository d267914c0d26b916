"""Evenstep: the experiment defines the result; hardware and interruptions change only the speed."""

__version__ = "0.1.0"
