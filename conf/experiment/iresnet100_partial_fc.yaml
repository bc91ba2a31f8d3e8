# @package _global_
# arcface_torch's recipe for millions of people, for 8 GPUs.
defaults:
  - iresnet50
  - override /head: cosface

backbone:
  depth: 100
head:
  sample_rate: 0.2
