# A list of phases that follow the warm-up in turn. Replace this example with your own.
name: phases
phases:
  - {duration: 50%}
  - {end_lr: 0, shape: linear}
