# @package _global_
# arcface_torch's recipe for its tiny ViT, for 8 GPUs.
defaults:
  - override /backbone: vit
  - override /head: cosface

batch_size: 512
backbone:
  drop_path: 0.05
data:
  augment: flip
head:
  sample_rate: 0.3
optimizer:
  lr: 0.001
  weight_decay: 0.1
trainer:
  max_epochs: 40
