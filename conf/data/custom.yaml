# A function that returns {train: ..., val: ..., test: ...}. Every other key is an argument.
_target_: ???
