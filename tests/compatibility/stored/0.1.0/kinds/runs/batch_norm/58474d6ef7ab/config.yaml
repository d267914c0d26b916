# The settings of Evenstep run 58474d6ef7ab
name: batch_norm
seed: 0
model:
  _target_: project.Normed
data:
  _target_: project.load
task:
  name: classification
  label_smoothing: 0.0
  top_k: []
train:
  batch_size: 8
  duration: 8
  stop_after: 3
  shuffle: true
  shuffle_window: 10000
  samples_per_epoch: null
  epoch_length: null
  restart_data: false
  skip: null
  calibrate: null
  data_seed: null
  remainder: keep
  clip_norm: null
  clip_norm_type: 2.0
optimizer:
  name: sgd
  lr: 0.1
  reference_batch: null
  decay_biases_and_norms: false
  groups: []
  freeze: []
  layer_decay: 1.0
  weight_decay: 0.0
  momentum: 0.0
  dampening: 0.0
  nesterov: false
scheduler:
  name: constant
  warmup: 0
  start_lr: 0.0
precision:
  name: fp64
  deterministic: false
eval:
  every: 4
  after: null
  at_start: false
  max_samples: null
  rotate: false
  metric: val/loss
  mode: auto
  patience: null
  min_delta: 0.0
init:
  path: null
  load:
  - model
  strict: true
parallel:
  name: ddp
  tensor: 1
  sequence: false
  pipeline: 1
  schedule: 1f1b
  stages_per_device: 2
  context: 1
  expert: 1
  plan:
    blocks: null
    before: null
    after: null
    columns: null
    rows: null
    vocabulary: null
    attention: null
    whole_sequence: null
    experts: null
    heads: null
  recompute: none
  offload_activations: false
  sync_batch_norm: false
  unused_parameters: true
  backend: auto
  timeout: 30min
  bucket_size: 25M
hardware:
  name: cpu
  nodes: 1
  devices: 1
  micro_batch_size: 4
  eval_micro_batch_size: null
  device_memory: null
  workers: 0
  prefetch: null
  tune_workers: null
  pin: none
  threads: 1
  jobs_at_once: null
  jobs_per_gpu: 1
compile:
  scope: none
  backend: inductor
  mode: default
  cache: null
checkpoint:
  every: 10min
  at_start: false
  keep: 1
  keep_every: null
  older: whole
  prefix: null
  folder: null
  background: auto
  copy_to: null
hub:
  repo: null
  push: end
  private: true
  revision: null
log:
  every: 1
  window: 1
  level: info
  rank_level: error
  tensorboard: false
  accept_gaps: false
inspect:
  profile: null
  profile_memory: true
  summaries: []
  every: 100
  sharding: false
  graphs: false
  dry_run: false
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
  name: null
  tags: []
  timeout: 30.0
