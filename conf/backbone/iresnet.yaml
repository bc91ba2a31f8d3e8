_target_: facekit.models.backbones.iresnet.IResNet
input_size: [112, 112]
embedding_size: 512
depth: 18
