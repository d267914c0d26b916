defaults:
  - override /data: digits
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam

model: {_target_: examples.diffusion.Denoiser}
task: {_target_: examples.diffusion.Diffusion}
optimizer: {lr: 3e-3}
train: {batch_size: 128, duration: 3000}
eval: {every: 10%, at_start: true, metric: val_ema/loss}
log: {every: 5%}
callbacks:
  ema: {decay: 0.99}
  images: {_target_: examples.diffusion.Samples}
