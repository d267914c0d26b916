# Adafactor, as torch has it: the rate is relative to the size of each parameter.
name: adafactor
