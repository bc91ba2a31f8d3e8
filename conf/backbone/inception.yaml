_target_: facekit.models.backbones.inception_resnet.InceptionResnet
input_size: [160, 160]
embedding_size: 512
# vggface2 or casia-webface
pretrained: null
