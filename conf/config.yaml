# The groups, and the choice that holds unless an experiment or the command line makes another.
# docs/settings.md lists every setting with its default; `--cfg job` shows those of one command.
defaults:
  - _self_
  - model: null
  - data: null
  - task: classification
  - optimizer: adamw
  - scheduler: constant
  - precision: fp32
  - parallel: ddp
  - hardware: auto
  - wandb: auto
  - override hydra/job_logging: none
  - override hydra/launcher: evenstep

hydra:
  output_subdir: null
  sweep:
    dir: ${root}/${name}/.launches/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ""
