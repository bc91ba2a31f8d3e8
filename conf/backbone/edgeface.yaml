_target_: facekit.models.backbones.edgeface.EdgeFace
input_size: [112, 112]
embedding_size: 512
# xxs, xs, s or base
variant: xxs
# The paper's gamma: 0.6 for its xs, and 0.5 for its s. null keeps the linear layers whole.
rank_ratio: null
