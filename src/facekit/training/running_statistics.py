from torch import nn


class RunningStatistics:
    """Undoes what an overflow does to BatchNorm.

    In float16 a forward pass overflows now and then. The optimiser skips that step, but the running mean and variance
    have taken in a NaN by then, and would keep it for good.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._good = {name: x.clone() for name, x in model.named_buffers() if x.is_floating_point()}

    def mend(self) -> None:
        """Put back the values of the last call wherever they are no longer finite. It never makes a GPU wait."""
        for name, buffer in self.model.named_buffers():
            if name in self._good:
                self._good[name] = buffer.where(buffer.isfinite(), self._good[name].to(buffer.device))
                buffer.data.copy_(self._good[name])
