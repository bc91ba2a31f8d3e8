"""Making a model's first layer ignore rows at the top and bottom of its input."""

import torch
from torch import Tensor, nn

# Saved with the weights, so that loading can put the window back.
ROWS_BUFFER = "skipped_rows"


def skipped_rows(layer: nn.Module) -> tuple[int, int]:
    return vars(layer).get("window", (0, 0))


def skip_rows(layer: nn.Module, top: int, bottom: int) -> None:
    if not hasattr(layer, ROWS_BUFFER):
        layer.register_forward_pre_hook(_crop)
    # Tracing needs plain numbers.
    vars(layer)["window"] = top, bottom
    layer.register_buffer(ROWS_BUFFER, torch.tensor([top, bottom], device=layer.get_parameter("weight").device))


def _crop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    top, bottom = skipped_rows(layer)
    return inputs[0][:, :, top : -bottom or None]
