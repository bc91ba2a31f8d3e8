# @package _global_
# arcface_torch's recipe, for 8 GPUs: a total batch of 1,024.
defaults:
  - override /backbone: iresnet
  - override /optimizer: sgd

batch_size: 128
warm_up: 0
backbone:
  depth: 50
data:
  augment: flip
