# The search behind shakespeare_speedrun: the lowest loss for a fixed amount of arithmetic.
experiment: shakespeare_speedrun
settings:
  train.duration: 250
search:
  method: tpe
  trials: 18
  round: 6
  space:
    optimizer.lr: {from: 0.01, to: 0.08, log: true}
    optimizer.adamw_lr: {from: 0.003, to: 0.04, log: true}
    optimizer.momentum: {from: 0.6, to: 0.95}
    model.embedding_std: {from: 0.1, to: 2.0, log: true}
    model.heads: [3, 4, 6]
    scheduler.decay: [50%, 70%, 90%]
