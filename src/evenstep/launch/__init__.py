"""Turns jobs into running processes: on this machine, on Slurm or through Hydra's launchers.

A *job* is one set of validated settings to train, and its *ranks* are the processes that do so.
A *point* is a job of a sweep, with its run folder. The *dispatcher* decides which points need
work, and hands each to a *launcher*, which starts it.
"""
