criterion:
  _target_: facekit.pruning.criteria.random.Random
  rate: 0.3
