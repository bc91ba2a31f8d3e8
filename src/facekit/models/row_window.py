"""A first convolution that ignores rows at the top and bottom of its input."""

import functools

import torch
from torch import Tensor, nn

# Saved with the weights, so that loading can put the window back.
ROWS_BUFFER = "skipped_rows"


class RowWindow(nn.Conv2d):
    # The buffer's two values again, since tracing needs plain numbers.
    window: tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        top, bottom = self.window
        return super().forward(input[:, :, top : -bottom or None])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {ROWS_BUFFER}={self.window}"


def skipped_rows(layer: nn.Module) -> tuple[int, int]:
    return layer.window if isinstance(layer, RowWindow) else (0, 0)


def skip_rows(layer: nn.Module, top: int, bottom: int) -> None:
    """Turn a convolution into a `RowWindow` in place, so that its weights keep their names in a checkpoint."""
    layer.__class__ = _with_window(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, RowWindow)
    layer.window = top, bottom
    layer.register_buffer(ROWS_BUFFER, torch.tensor([top, bottom], device=layer.weight.device))


@functools.cache
def _with_window(kind: type[nn.Module]) -> type[nn.Module]:
    if issubclass(kind, RowWindow):
        return kind
    if not issubclass(kind, nn.Conv2d):
        raise ValueError(f"only a convolution can skip rows, not a {kind.__name__}")
    # timm has convolutions with a forward of their own, such as those that pad as TensorFlow does.
    return RowWindow if kind is nn.Conv2d else type(f"RowWindow{kind.__name__}", (RowWindow, kind), {})
