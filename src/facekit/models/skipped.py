"""What is left of a torch module that went with its residual branch."""

from typing import Any

from torch import Tensor, nn

# Saved with the weights, so that loading knows which modules went.
LEFT_BUFFER = "left_behind"


class Skipped(nn.Module):
    """Gives a constant in the shape of its input or, if the constant is empty, the input itself."""

    left_behind: Tensor

    def __init__(self, constant: Tensor) -> None:
        super().__init__()
        self.register_buffer(LEFT_BUFFER, constant)

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        # A copy, since blocks add their shortcut in place.
        return self.left_behind.to(x.dtype).expand_as(x).clone() if self.left_behind.numel() else x
