_target_: facekit.models.backbones.face_vit.FaceVit
input_size: [112, 112]
embedding_size: 512
width: 256
depth: 12
drop_path: 0.1
