defaults:
  - common
  - data: folder
  - backbone: mobilefacenet
  - head: arcface
  - optimizer: adamw
  - pruning: none
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: runs/${now:%Y-%m-%d_%H-%M-%S}
resume: null
licence: unknown
batch_size: 64

# Any argument of Lightning's Trainer; add others with +trainer.NAME=VALUE.
trainer:
  max_epochs: 20
  accelerator: auto
  devices: 1
  precision: auto
  gradient_clip_val: 5

recover:
  minutes: 1

# With labels, after filters are cut.
finetune:
  epochs: 3
  lr_share: 0.2

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
