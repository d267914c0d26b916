# Two optimizers, each plain (rho 0) and with SAM at two radii, over three seeds.
experiment: sam
grid:
  optimizer:
    sgd: {lr: 0.1, momentum: 0.9}
    adam: {lr: 0.01}
  task.rho: [0, 0.1, 0.3]
  seed: [0, 1, 2]
