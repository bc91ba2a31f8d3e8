import torch
from torch import nn

from facekit.pruning.masks.base import Masking
from facekit.pruning.masks.dynamic_mask import DynamicMask


def test_a_linear_layer_at_every_position_counts_as_a_convolution_and_its_zeros_have_one_sign():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Linear(8, 8), nn.Flatten(), nn.Linear(256, 8), nn.Linear(8, 8))
    masking = Masking(DynamicMask(r_set=0.5))
    assert masking.targets(model, torch.zeros(2, 3, 8, 8)) == ["1"] and masking.apply(model, ["1"]) >= 0.5
    assert not model[1].weight[model[1].weight == 0].signbit().any()
