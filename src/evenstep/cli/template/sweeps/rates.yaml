# evenstep run -m +sweep=rates
experiment: spirals
grid:
  optimizer.lr: [1e-3, 3e-2]
  seed: [0, 1]
