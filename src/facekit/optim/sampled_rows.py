import torch
from torch import Tensor


class SampledRows:
    """For one step, shows any optimiser only those rows of a parameter that its sparse gradient names."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, self.state = parameter.grad.coalesce(), optimizer.state[parameter]
        self.parameter, self.values, self.rows = parameter, parameter.data, gradient.indices()[0]
        self.kept = {key: value for key, value in self.state.items() if has_rows(value)}
        self.state.update({key: value.index_select(0, self.rows) for key, value in self.kept.items()})
        parameter.grad = None
        parameter.data = self.values.index_select(0, self.rows)
        parameter.grad = gradient.values()

    def put_back(self) -> None:
        self.parameter.grad = None
        self.parameter.data = self.values.index_copy_(0, self.rows, self.parameter.data)
        for key, value in self.state.items():
            if has_rows(value):
                whole = self.kept[key] if key in self.kept else torch.zeros_like(self.values)
                self.state[key] = whole.index_copy_(0, self.rows, value)


def has_rows(state: object) -> bool:
    """Momentum has; a count of steps has not."""
    return isinstance(state, Tensor) and state.ndim == 2
