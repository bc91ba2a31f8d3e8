mask:
  _target_: facekit.pruning.masks.dynamic_mask.DynamicMask
  r_channel: 0.3
  r_spatial: 0.3
  r_set: 0.4
  threshold: 0.0
  merge: all
  channels: output
  boundaries: [0.0]
