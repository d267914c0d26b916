defaults:
  - override /data: digits
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam
  - override /scheduler: cosine

model: {_target_: examples.distillation.Net, width: 16}
task:
  _target_: examples.distillation.Distillation
  teacher: {_target_: examples.distillation.Net, width: 128}
  weights: examples/teacher.safetensors
  temperature: 4.0
optimizer: {lr: 3e-2}
train: {batch_size: 64, duration: 50epochs}
eval: {every: 10%, at_start: true}
log: {every: 5%}
