_target_: facekit.models.backbones.timm_backbone.TimmBackbone
name: resnet18.a1_in1k
pretrained: true
input_size: [112, 112]
embedding_size: 256
# End the model at this feature map. null keeps all of it.
stage: null
