criterion:
  _target_: facekit.pruning.criteria.magnitude.Magnitude
  rate: 0.3
