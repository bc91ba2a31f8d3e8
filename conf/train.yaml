defaults:
  - common
  - data: folder
  - backbone: mobilefacenet
  - head: arcface
  - optimizer: adamw
  - pruning: none
  - logger: [csv, tensorboard]
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: runs/${now:%Y-%m-%d_%H-%M-%S}
# A checkpoint, or `auto` for the last one in `out` if there is one.
resume: null
# How often the last checkpoint is also saved inside an epoch.
checkpoint_minutes: 15
# A trained model to start from, in place of `backbone`.
model: null
# A model whose outputs this one learns to give.
teacher: null
teacher_weight: 1.0
# null: the teacher sees every augmented picture. A number: it runs once, on up to that many photos of each person.
teacher_photos: null
# With teacher_photos: the weight of the teacher's inner features. It fades as training goes on.
teacher_features: 0.0
licence: null
# For each process.
batch_size: 64
# Ends the run, and its schedule, after this long.
minutes: null
# The share of the run over which the learning rate rises.
warm_up: 0.1
freeze_norm: false
# null compiles long runs on a GPU.
compile: null
# More sets to score after each epoch. null: the .bin files beside train.rec.
also_score: null

# Any argument of Lightning's Trainer; add others with +trainer.NAME=VALUE.
trainer:
  max_epochs: 20
  accelerator: auto
  # null: what torchrun or srun started, else 1.
  devices: null
  num_nodes: null
  accumulate_grad_batches: 1
  precision: auto
  gradient_clip_val: 5

recover:
  minutes: 1

# With labels, after filters are cut.
finetune:
  epochs: 3
  lr_share: 0.2

hydra:
  sweep:
    dir: ${out}
