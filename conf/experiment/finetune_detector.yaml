# @package _global_
# A trained YuNet or SCRFD, on your own scenes.
defaults:
  - override /optimizer: soap

model: ???
batch_size: 16
freeze_norm: true
optimizer:
  lr: 0.001
trainer:
  max_epochs: 5
