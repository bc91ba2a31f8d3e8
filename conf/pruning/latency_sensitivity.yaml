criterion:
  _target_: facekit.pruning.criteria.latency_sensitivity.LatencySensitivity
  share: 0.01
  initial_rate: 0.1
  step: 0.1
  max_loss: 0.005
  norm: sum
