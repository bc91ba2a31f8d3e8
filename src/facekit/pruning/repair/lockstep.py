"""Running many batches through a model side by side, a layer at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from greenlet import getcurrent, greenlet
from torch import Tensor, nn


def layer_by_layer(model: nn.Module, names: Sequence[str], batches: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields what every batch brings to each named layer, which runs, with any change made to it, only afterwards.

    Each batch's forward pass waits in a coroutine of its own. One pass over all the pictures at once would do the
    same, but holds each layer's output and every intermediate result for all of them together.
    """
    caller, passes = getcurrent(), [greenlet(model) for _ in batches]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(lambda _, x: _wait(caller, x[0])))
        for one in passes:
            stack.callback(one.throw)
        inputs: list[Tensor] = list(batches)
        for _ in names:
            # In place, so that each batch's last input is freed as it moves on.
            for index, one in enumerate(passes):
                inputs[index] = one.switch(inputs[index])
            yield inputs


def _wait(caller: greenlet, x: Tensor) -> None:
    caller.switch(x)
