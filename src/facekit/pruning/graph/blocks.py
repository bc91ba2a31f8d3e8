"""Removing whole residual branches: `x + f(x)` becomes `x + the mean of f`."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from facekit.models.onnx_graph.edits import Node
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.skipped import Skipped
from facekit.pruning.graph.layers import Layer, weighted_layers
from facekit.pruning.graph.surgery import sharing_weights
from facekit.pruning.graph.tape import RUN_ERRORS, Step, Tape, Value
from facekit.pruning.probe import Probe, evaluating

_SUMS = {"Add", "Sum", "add", "iadd", "radd"}


@dataclass(frozen=True)
class Block:
    """A residual branch. It stays valid in a model that has since lost channels, rows or other blocks."""

    name: str
    # The weighted layers that go with it, in the order in which they run. They include those of any block inside it.
    layers: tuple[str, ...]
    # In an ONNX graph, the branch's result. In any other model, the modules that make up the branch, in their order.
    parts: tuple[str, ...]


def removable_blocks(model: nn.Module, layers: list[Layer], probe: Probe) -> list[Block]:
    """Every branch that is added to its own input, in the order of the sums."""
    tape, weighted = Tape(model, probe.example), {layer.name for layer in layers}
    blocks: list[Block] = []
    for result, steps in _branches(tape):
        names = tuple(dict.fromkeys(step.layer for step in steps if step.layer in weighted))
        parts = (result.name,) if isinstance(model, OnnxGraph) else _modules(tape, result, steps)
        if names and parts:
            block = Block(_name(names, {block.name for block in blocks}), names, parts)
            if isinstance(model, OnnxGraph) or _runs_without(model, block, probe.example, tape):
                blocks.append(block)
    return blocks


def without_block(model: nn.Module, block: Block, probe: Probe) -> nn.Module:
    """A copy in which the branch is its mean in each channel, over the first calibration batch."""
    child = copy.deepcopy(model)
    # It may have gone already, inside a larger block.
    if not weighted_layers(child).keys().isdisjoint(block.layers):
        _remove(child, block, probe.batches[0][0])
    return child


def _branches(tape: Tape) -> Iterator[tuple[Value, list[Step]]]:
    """Each branch's result, with the steps that nothing else needs."""
    alive = tape.leading_to(tape.results)
    for total in tape.steps:
        if total.kind not in _SUMS or len(total.inputs) != 2 or total not in alive:
            continue
        for shortcut, result in (total.inputs, total.inputs[::-1]):
            if shortcut.constant is not None or shortcut.shape != total.outputs[0].shape:
                continue
            inside = tape.leading_to([result])
            # A positional encoding is a branch that reads no more than its input's shape.
            if result.constant is not None or any(shortcut in step.inputs for step in inside):
                needed = tape.leading_to([*tape.results, shortcut], without=total)
                yield result, [step for step in tape.steps if step in inside and step not in needed]


def _modules(tape: Tape, result: Value, steps: list[Step]) -> tuple[str, ...]:
    """The largest modules that work for the branch alone, or none if the last of them does not decide its result."""
    shared = {name for step in set(tape.steps) - set(steps) for name in step.within}
    owners = {step: next((name for name in step.within if name not in shared), None) for step in steps}
    parts = tuple(dict.fromkeys(filter(None, owners.values())))
    if not parts or any(step.layer and not owners[step] for step in steps):
        return ()
    waiting = [result]
    while waiting:
        value = waiting.pop()
        if value.constant is None:
            if (step := tape.makers.get(value)) is None or step not in owners:
                return ()
            waiting += [] if owners[step] == parts[-1] else step.inputs
    return parts


def _name(layers: tuple[str, ...], taken: set[str]) -> str:
    """What the names of its layers have in common."""
    start = os.path.commonprefix(layers)  # noqa: RUF071 (These are no paths.)
    name = start if len(layers) == 1 else start[: max(start.rfind("."), start.rfind("_"), 0)]
    return name if name and name not in taken else f"{layers[0]} to {layers[-1]}"


def _runs_without(model: nn.Module, block: Block, example: Tensor, tape: Tape) -> bool:
    """A module's code may count on what its parts do to a shape, or read their attributes."""
    trial = sharing_weights(model)
    try:
        _skip(trial, block, example.new_zeros(1))
        return [x.shape for x in Tape(trial, example).results] == [x.shape for x in tape.results]
    except RUN_ERRORS:
        return False


@torch.no_grad()
def _remove(model: nn.Module, block: Block, images: Tensor) -> None:
    layers, end = weighted_layers(model), block.parts[-1]
    channels = len(next(layers[name] for name in reversed(block.layers) if name in layers).weight)
    means = []

    def see(node: Node, _: Any, result: Any) -> Any:
        if end in node["outputs"]:
            outputs = result if isinstance(result, tuple) else [result]
            means.append(_channel_means(outputs[node["outputs"].index(end)], channels))
        return result

    with evaluating(model):
        if isinstance(model, OnnxGraph):
            model(images, see)
        else:
            with model.get_submodule(end).register_forward_hook(
                lambda _, __, output: means.append(_channel_means(output, channels))
            ):
                model(images)
    if isinstance(model, OnnxGraph):
        model.rewire([node for node in model.nodes if end not in node["outputs"]], {end: means[0]})
    else:
        _skip(model, block, means[0])


def _skip(model: nn.Module, block: Block, constant: Tensor) -> None:
    for name in block.parts:
        left = constant if name == block.parts[-1] else constant.new_zeros(0)
        model.set_submodule(name, Skipped(left).train(model.training))


def _channel_means(values: Tensor, channels: int) -> Tensor:
    """Shaped to broadcast. Where a map is as high as it has channels, the channels are the axis that differs most."""
    axes = range(values.ndim)
    means = [
        values.float().mean([other for other in axes if other != axis], keepdim=True)
        for axis in axes[1:]
        if values.shape[axis] == channels
    ]
    return max(means, key=lambda mean: float(mean.var(correction=0)), default=values.float().mean().reshape(1))
