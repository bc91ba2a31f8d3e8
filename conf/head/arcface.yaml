_target_: facekit.models.heads.margin_head.MarginHead
scale: 64.0
margin:
  _target_: facekit.models.heads.arcface.ArcFace
  margin: 0.5
