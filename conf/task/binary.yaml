# One logit for each target, which is 0, 1 or a probability; -100 is ignored.
name: binary
