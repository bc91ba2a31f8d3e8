# @package _global_
defaults:
  - override /backbone: timm
  - override /pruning: [dynamic_mask, feature_svd]

licence: demonstration only
batch_size: 24
calibration_images: 96
data:
  name: AT&T Database of Faces
  holdout: 0.4
head:
  scale: 24.0
  margin:
    margin: 0.3
optimizer:
  lr: 0.001
trainer:
  max_epochs: 10
budget:
  macs: 0.4
cut:
  steps: 1
  trim: false
recover:
  steps: 40
finetune:
  epochs: 5
  lr_share: 0.5
