_target_: facekit.models.backbones.compact.Compact
input_size: [112, 112]
embedding_size: 128
width: 1.0
blocks: [1, 4, 1]
