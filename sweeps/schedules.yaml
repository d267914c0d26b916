# The peak rate against the schedule, for the GPT on Shakespeare.
experiment: shakespeare
grid:
  scheduler: [constant, linear, cosine, wsd]
  optimizer.lr: {from: 3e-4, to: 1e-2, count: 4, log: true}
