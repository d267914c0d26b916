# A copy of the model on each device, and the optimizer state shared out among them.
name: zero
