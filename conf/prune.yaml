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

hydra:
  sweep:
    dir: .
    subdir: .
