# A TPE search on the digits, scored on the mean of two seeds. Poor trials are dropped early.
experiment: digits
search:
  method: tpe
  trials: 18
  round: 6
  space:
    optimizer.lr: {from: 1e-4, to: 1e-1, log: true}
    optimizer.weight_decay: {from: 1e-4, to: 1.0, log: true}
    model.hidden: [[64], [128], [128, 64]]
halving:
  rungs: [20%]
  factor: 3
grid:
  seed: [0, 1]
