_target_: facekit.models.soap.Soap
_partial_: true
# A share of each layer's root-mean-square weight.
lr: 0.03
