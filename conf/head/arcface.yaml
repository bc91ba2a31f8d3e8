_target_: facekit.models.heads.margin_head.MarginHead
scale: 64.0
sub_centres: 1
# Partial FC: the share of the class centres that a step uses.
sample_rate: 1.0
margin:
  _target_: facekit.models.heads.arcface.ArcFace
  margin: 0.5
