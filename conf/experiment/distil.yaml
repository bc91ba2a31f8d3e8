# @package _global_
# A small model learns a large one's embeddings. It needs no labels.
defaults:
  - override /head: none
  - override /optimizer: soap

teacher: ???
batch_size: 32
warm_up: 0.03
data:
  augment: recovery
