# @package _global_
# The most from minutes on a CPU, where a run sees each photo only a few times.
defaults:
  - override /head: cosface
  - override /optimizer: soap

minutes: 30
batch_size: 64
warm_up: 0.03
data:
  augment: flip
  holdout: 0.02
head:
  scale: 20.0
  margin:
    margin: 0.1
optimizer:
  lr: 0.025
trainer:
  max_epochs: 1000
