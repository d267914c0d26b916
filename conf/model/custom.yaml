# A class or function that gives an nn.Module. Every other key is one of its arguments.
_target_: ???
