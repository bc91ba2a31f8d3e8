defaults:
  - common
  - data: folder
  - pruning: reconstruction
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model: ???
out: ???
batch_size: 32

data:
  augment: recovery

# What latency is measured with. By default: all cores, and the fastest runtime and precision.
compute:
  threads: null
  runtime: null
  precision: null

hydra:
  sweep:
    dir: .
    subdir: .
