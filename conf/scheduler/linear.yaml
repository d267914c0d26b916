# A straight line from the peak to end_lr.
name: linear
