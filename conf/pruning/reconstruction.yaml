criterion:
  _target_: facekit.pruning.criteria.reconstruction.Reconstruction
# The budget when none is given.
default_macs: 0.5
