# @package _global_
# A trained model and few photos.
defaults:
  - override /head: cosface
  - override /optimizer: soap

model: ???
batch_size: 32
freeze_norm: true
data:
  holdout: 0.3
head:
  scale: 24.0
  margin:
    margin: 0.3
optimizer:
  lr: 0.001
trainer:
  max_epochs: 10
