# The class centres come from the teacher.
_target_: facekit.models.heads.teacher_centres.TeacherCentres
scale: 64.0
# Partial FC: the share of the class centres that a step uses.
sample_rate: 1.0
margin:
  _target_: facekit.models.heads.arcface.ArcFace
  margin: 0.45
