defaults:
  - override /data: custom
  - override /model: custom
  - override /task: causal_lm
  - override /optimizer: adam

data: {_target_: examples.lstm.echoes, streams: "${train.batch_size}"}
model: {_target_: examples.lstm.Lstm, carry: true}
optimizer: {lr: 1e-2}
train: {batch_size: 32, duration: 5epochs, shuffle: false, clip_norm: 1}
eval: {every: 1epoch, at_start: true}
log: {every: 5%}
