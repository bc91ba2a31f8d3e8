# @package _global_
# A small model learns a large one's embeddings. With labels, it also learns that model's class centres.
defaults:
  - override /head: adadistill
  - override /optimizer: soap

teacher: ???
batch_size: 32
warm_up: 0.03
data:
  augment: recovery
