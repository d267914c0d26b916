# A loss of (output, target): a function, or a class that every other key is passed to.
_target_: ???
