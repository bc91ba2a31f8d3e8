from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

# Model inputs, and whatever the task's loss needs beside them.
Batch = tuple[Tensor, Any]
# A CPU is fastest on so few pictures at once, whose feature maps stay in its cache.
PIECE = 8


def pieces(images: Tensor, size: int = PIECE) -> tuple[Tensor, ...]:
    return images.tensor_split(-(-len(images) // size)) if images.is_cpu else (images,)


def unit_embedding(output: Tensor) -> Tensor:
    return functional.normalize(output.flatten(1).float())


@dataclass(frozen=True)
class Probe:
    """All that pruning knows of a task. Give one to `CutCallback` to prune a model that is no face recogniser.

    Example, for a classifier:

        Probe(
            batches=[(images, labels), ...],
            loss=lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
            evaluate=accuracy_on_held_out_data,
            stream=lambda: (images for _ in itertools.count() for images, _ in loader),
            signal=lambda output, reference: output.softmax(1),
        )
    """

    # Calibration data: a few hundred samples, from which channels are scored and layers refitted.
    batches: Sequence[Batch]
    # The task's loss. Its gradient must not vanish at the trained weights.
    loss: Callable[[nn.Module, Batch], Tensor]
    # The task's accuracy, from 0 to 1.
    evaluate: Callable[[nn.Module], float]
    # An endless supply of inputs to recover on.
    stream: Callable[[], Iterator[Tensor]]
    # An output as [sample, value], scaled so that squared distance from the second output, a reference, means damage.
    signal: Callable[[Any, Any], Tensor] = lambda output, _: unit_embedding(output)
    # Whether a few places in a picture decide the output, so that refitting must favour them.
    localised: bool = False

    @property
    def example(self) -> Tensor:
        return self.batches[0][0][:2]

    @property
    def pieces(self) -> list[Tensor]:
        """The calibration inputs, as many at a time as suit the device."""
        return [piece for images, _ in self.batches for piece in pieces(images)]

    def miss(self, found: Any, wanted: Any) -> Tensor:
        return self.signal(found, wanted) - self.signal(wanted, wanted)


def every_value(output: Any, _: Any = None) -> Tensor:
    return torch.cat([x.flatten() for x in tree_leaves(output) if isinstance(x, Tensor)])


def shape_probe(example: Tensor) -> Probe:
    """Enough to find which channels are coupled, which only compares outputs."""

    def no_data(*_: Any) -> NoReturn:
        raise AssertionError("a check has no data")

    return Probe([(example, None)], no_data, no_data, no_data, every_value)


@contextmanager
def watching(model: nn.Module, names: Sequence[str], see: Callable[[str, Tensor, Tensor], Any]) -> Iterator[None]:
    """Call `see(name, input, output)` whenever a named layer runs. What it returns replaces the output."""

    def hook(name: str) -> Callable[..., Any]:
        return lambda _, inputs, output: see(name, inputs[0], output)

    with ExitStack() as handles:
        for name in names:
            handles.enter_context(model.get_submodule(name).register_forward_hook(hook(name)))
        yield


@contextmanager
def evaluating(model: nn.Module, gradients: bool | None = None) -> Iterator[None]:
    """Evaluation mode, with weight gradients on or off, and everything put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.eval()
    if gradients is not None:
        model.requires_grad_(gradients)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


@contextmanager
def layer_inputs(model: nn.Module, names: set[str]) -> Iterator[dict[str, Tensor]]:
    """Collect each named layer's input, as an alias of its own, so that its gradient is that layer's alone."""
    read: dict[str, Tensor] = {}

    def hook(name: str) -> Callable[..., Tensor]:
        def alias(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            read[name] = torch.ops.aten.alias(inputs[0])
            return read[name]

        return alias

    with ExitStack() as handles:
        for name in names:
            handles.enter_context(model.get_submodule(name).register_forward_pre_hook(hook(name)))
        yield read
