# @package _global_
# A detector from scratch.
defaults:
  - override /backbone: detector
  - override /optimizer: soap

batch_size: 16
warm_up: 0.03
trainer:
  max_epochs: 100
