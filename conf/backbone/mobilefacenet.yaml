_target_: facekit.models.backbones.mobilefacenet.MobileFaceNet
input_size: [112, 112]
embedding_size: 128
width: 1.0
stream: 1
blocks: [1, 4, 6, 2]
