criterion:
  _target_: facekit.pruning.criteria.feature_svd.FeatureSvd
  rate: 0.3
  threshold: null
