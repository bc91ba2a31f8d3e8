# @package _global_
# The most from minutes on a CPU and a teacher, which costs several times as much a photo as its student.
defaults:
  - override /backbone: compact
  - override /head: adadistill
  - override /optimizer: soap

teacher: ???
teacher_photos: 8
teacher_features: 30.0
minutes: 30
batch_size: 96
warm_up: 0.03
data:
  augment: standard
  holdout: 0.02
head:
  scale: 32.0
  margin:
    margin: 0.1
optimizer:
  lr: 0.025
trainer:
  max_epochs: 1000
