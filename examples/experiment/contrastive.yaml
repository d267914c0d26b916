defaults:
  - override /data: digits
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam
  - override /scheduler: cosine

model: {_target_: examples.contrastive.Encoder}
task: {_target_: examples.contrastive.SimClr, temperature: 0.3}
optimizer: {lr: 5e-3}
train: {batch_size: 128, duration: 150epochs}
eval: {every: 10%, at_start: true}
log: {every: 5%}
