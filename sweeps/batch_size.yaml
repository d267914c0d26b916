# The batch size against the rate, for the same number of epochs.
experiment: digits
grid:
  train.batch_size: {from: 16, to: 256, count: 5, log: true}
  optimizer.lr: [0.003, 0.01, 0.03]
  seed: [0, 1]
