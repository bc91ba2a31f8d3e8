criterion:
  _target_: facekit.pruning.criteria.gradient_count.GradientCount
  coefficient: 0.5
  steps: 100
  gamma: 1.0
  variant: count
  action: remove
