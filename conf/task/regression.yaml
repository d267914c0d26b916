# The mean error over all elements of the targets.
name: regression
