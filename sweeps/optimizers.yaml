# Four optimizers on the digits, each with three rates of its own, over three seeds.
experiment: digits
settings:
  train.duration: 10epochs
grid:
  optimizer:
    sgd:
      lr: [0.03, 0.1, 0.3]
      momentum: 0.9
    adamw:
      lr: [0.003, 0.01, 0.03]
    lion:
      lr: [0.001, 0.003, 0.01]
    muon:
      lr: [0.01, 0.03, 0.1]
  seed: [0, 1, 2]
