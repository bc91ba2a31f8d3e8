# @package _global_
defaults:
  - override /backbone: timm
  - override /pruning: [dynamic_mask, reconstruction]

licence: demonstration only
batch_size: 24
calibration_images: 150
backbone:
  # With so few people, the early features of an ImageNet model carry over better than its late ones.
  stage: 2
data:
  name: AT&T Database of Faces
  # The report has people of its own, so half of this share is held out: 15 of 30. A threshold takes many people.
  holdout: 1.0
head:
  scale: 24.0
  margin:
    margin: 0.3
optimizer:
  lr: 0.0004
trainer:
  max_epochs: 6
budget:
  macs: 0.45
cut:
  steps: 1
  trim: false
recover:
  steps: 20
finetune:
  epochs: 3
  lr_share: 0.3
