defaults:
  - override /data: digits
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam
  - override /scheduler: cosine

model: {_target_: examples.vae.Vae, latents: 8}
task: {_target_: examples.vae.Elbo, beta: 1.0}
optimizer: {lr: 1e-2}
train: {batch_size: 64, duration: 50epochs}
eval: {every: 10%, at_start: true}
log: {every: 5%}
