"""A first convolution that ignores the margins of its input."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

# Saved with the weights, so that loading can put the window back.
ROWS_BUFFER, COLUMNS_BUFFER = "skipped_rows", "skipped_columns"


class Margins(NamedTuple):
    """In pixels."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    @classmethod
    def saved_in(cls, state: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(*(int(x) for key in (ROWS_BUFFER, COLUMNS_BUFFER) for x in state.get(prefix + key, (0, 0))))

    def plus(self, other: "Margins") -> "Margins":
        return Margins(*map(sum, zip(self, other, strict=True)))

    def __str__(self) -> str:
        return ", ".join(f"{size} pixels at the {side}" for side, size in self._asdict().items() if size)


class Window(nn.Conv2d):
    # The buffers' values again, since tracing needs plain numbers.
    margins: Margins

    def forward(self, input: Tensor) -> Tensor:
        top, bottom, left, right = self.margins
        return super().forward(input[:, :, top : -bottom or None, left : -right or None])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.margins!r}"


def margins_of(layer: nn.Module) -> Margins:
    return layer.margins if isinstance(layer, Window) else Margins()


def set_margins(layer: nn.Module, margins: Margins) -> None:
    """Turn a convolution into a `Window` in place, so that its weights keep their names in a checkpoint."""
    layer.__class__ = _with_window(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, Window)
    layer.margins = margins
    for buffer, pair in ((ROWS_BUFFER, margins[:2]), (COLUMNS_BUFFER, margins[2:])):
        if any(pair):
            layer.register_buffer(buffer, torch.tensor(pair, device=layer.weight.device))


@functools.cache
def _with_window(kind: type[nn.Module]) -> type[nn.Module]:
    if issubclass(kind, Window):
        return kind
    if not issubclass(kind, nn.Conv2d):
        raise ValueError(f"only a convolution can skip margins, not a {kind.__name__}")
    # timm has convolutions with a forward of their own, such as those that pad as TensorFlow does.
    return Window if kind is nn.Conv2d else type(f"Window{kind.__name__}", (Window, kind), {})
