mask:
  _target_: facekit.pruning.masks.dynamic_mask.DynamicMask
  r_channel: 0.075
  r_spatial: 0.075
  r_set: 0.1
  threshold: 0.0
  merge: all
  channels: output
  boundaries: [0.0]
