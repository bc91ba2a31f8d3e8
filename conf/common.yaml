# Settings that `train` and `prune` share. docs/pruning.md explains them.
seed: 0

# People to report accuracy on. Without either, some are held out of the data.
eval:
  pairs: null
  images: null
  # For a detector: a label file, whose photos are under `images`.
  labels: null

layers:
  indices: []
  names: []
  min_flops: null
  min_params: null
  min_flops_share: null
  min_params_share: null
  match: all
  exclude: []

budget:
  macs: null
  params: null
  latency: null
  max_loss: null
  spread: error

# Whether the pruned model is written in int8. null: if budget.latency is set and int8 is faster on this machine.
int8: null

cut:
  steps: 1
  multiple: 16
  refit: true
  trim: true
  blocks: true
  operators: true

recover:
  minutes: 5
  steps: null
  lr: 0.005
  features: 4.0

# null: from 128 for a heavy model to 1,024 for a light one.
calibration_images: null
profile: null

# What latency is measured with. By default: all cores, and the fastest runtime and precision.
compute:
  threads: null
  runtime: null
  precision: null

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
