# @package _global_
# arcface_torch's recipe for its `mbf`, for 8 GPUs.
defaults:
  - override /optimizer: sgd

batch_size: 128
warm_up: 0
backbone:
  embedding_size: 512
  stream: 2
data:
  augment: flip
optimizer:
  weight_decay: 0.0001
trainer:
  max_epochs: 40
