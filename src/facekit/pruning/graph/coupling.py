"""Following every channel from the layer that makes it to all that read it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from facekit.pruning.graph.commuting import spans, surviving_axis
from facekit.pruning.graph.labels import Ledger, along, axes_of, compact
from facekit.pruning.graph.layers import Weighted, is_depthwise
from facekit.pruning.graph.tape import LAYERS, Step, Tape, Value

# In lower case. These only move numbers, so they can move labels too.
_MOVES = {
    *("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "movedim", "swapaxes"),
}
_PICKS = {"slice", "split", "gather", "getitem", "chunk", "tensor_split", "narrow", "select", "unbind", "index_select"}
_JOINS = {"concat", "cat", "concatenate"}
# A mean over fewer channels is much the same, so these two kinds do not keep a channel from going.
_NORMS = {"layer_norm", "layernormalization", "rms_norm", "rmsnormalization"}
_STATISTICS = {"mean", "reducemean", "var", "std", "var_mean"}


@dataclass(frozen=True, eq=False)
class Pick:
    """In an ONNX graph, a value that is some of another's channels: a part of a split, or a shuffle."""

    source: Value
    result: Value
    axis: int
    positions: Tensor


class Coupling:
    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self.model, self.tape, self.ledger = model, tape, Ledger()
        self.labels: dict[Value, Tensor] = {}
        # The channels of each layer, by its name and its role in a `ChannelGroup`.
        self.layers: dict[tuple[str, str], Tensor] = {}
        self.picks: list[Pick] = []
        self._alive, self._saved = tape.leading_to(tape.results), model.state_dict().keys()
        with torch.no_grad():
            for step in tape.steps:
                self._follow(step)
        for result in tape.results:
            self._hold(result, "the model's output")
        self.units = self._one_axis_each()

    def _one_axis_each(self) -> Tensor:
        """What is left of a tensor must be a tensor, so its units may change along one axis only."""
        while True:
            units, settled = self.ledger.units(), True
            for value, labels in self.labels.items():
                if labels.squeeze().ndim > 1 and len(axes := axes_of(compact(units[labels]))) > 1:
                    axes.remove(max(axes, key=labels.size))
                    self.ledger.mix(labels, axes, self.tape.makers[value].operator)
                    settled = False
            if settled:
                return units

    def _hold(self, value: Value, operator: str) -> None:
        if value in self.labels:
            self.ledger.hold(self.labels[value], operator)

    def _follow(self, step: Step) -> None:
        kind = step.kind.lower()
        if step.layer:
            return self._through_layer(step)
        if step.kind == "Shape" or self.labels.keys().isdisjoint(step.inputs):
            return None
        # A torch `gather` picks by another rule than ONNX's.
        moves = kind in _MOVES | _PICKS and step.kind != "gather" and step.inputs[0] in self.labels
        if moves and all(x.constant is not None and x not in self.labels for x in step.inputs[1:]):
            return self._through_move(step)
        if kind in _JOINS and self._concatenated(step):
            return None
        return self._through_operator(step)

    def _through_layer(self, step: Step) -> None:
        layer, source, result = self.model.get_submodule(step.layer), step.inputs[0], step.outputs[0]
        axis = -1 if isinstance(layer, nn.Linear) else 1

        def channels(role: str, value: Value) -> Tensor:
            # A layer that runs twice has the same channels both times.
            if (step.layer, role) not in self.layers:
                self.layers[step.layer, role] = self.ledger.new(value.shape[axis])
            return along(self.layers[step.layer, role], axis, len(value.shape))

        if isinstance(layer, nn.PReLU) and layer.num_parameters == 1:
            return self._through_operator(step)
        mixes = isinstance(layer, Weighted) and not is_depthwise(layer)
        read = channels("consumers" if mixes else "followers", source)
        self.labels[result] = channels("producers", result) if mixes else read
        if source in self.labels and step in self._alive:
            self.ledger.tie(read, self.labels[source])
        else:
            self.ledger.hold(self.ledger.tie(read, self.labels.get(source, read)), step.layer)
        if mixes and getattr(layer, "groups", 1) > 1:
            for value in (source, result):
                self._hold(value, f"the grouped convolution {step.layer}")
        return None

    def _moved(self, steps: list[Step], labels: Tensor) -> list[Tensor]:
        """What the steps, one after another, make of labels."""
        moved = [labels.to(self.tape.device).expand(steps[0].inputs[0].shape)]
        for step in steps:
            moved = step.redo(moved[0].contiguous(), *(value.constant for value in step.inputs[1:]))
        return [compact(x).cpu() for x in moved]

    def _through_move(self, step: Step) -> None:
        labels = self.labels[step.inputs[0]]
        moved = self._moved([step], labels)
        self.labels |= zip(step.outputs, moved, strict=True)
        if step.kind == "Reshape":
            self._note_shuffle(step)
        for axis in axes_of(labels) if step.kind.lower() in _PICKS else []:
            positions = torch.arange(labels.shape[axis])
            taken = self._moved([step], along(positions, axis, labels.ndim))
            if all(x.flatten().equal(positions) for x in taken):
                continue
            picks = [Pick(step.inputs[0], y, axis, x.flatten()) for x, y in zip(taken, step.outputs, strict=True)]
            if step.node and all(map(_along_its_axis_only, picks)):
                self.picks += picks
            elif step.kind == "chunk" and len({value.shape for value in step.outputs}) == 1:
                # A module's code cannot be rewritten, so the parts must stay equal.
                self.ledger.tie(*moved)
            else:
                self.ledger.mix(labels, [axis], step.operator)

    def _note_shuffle(self, last: Step) -> None:
        """Reshape, Transpose and Reshape back. Seen as one pick, a shuffle ties no channel to another."""
        steps = [last]
        for kind in ("Transpose", "Reshape"):
            step = self.tape.makers.get(value := steps[0].inputs[0])
            if step is None or step.kind != kind or len(self.tape.readers[value]) > 1:
                return
            steps.insert(0, step)
        source, result = steps[0].inputs[0], last.outputs[0]
        if source.shape != result.shape or len(axes := axes_of(self.labels[source])) != 1:
            return
        everywhere = torch.arange(source.shape.numel()).reshape(source.shape)
        (positions,) = self._moved(steps, along(torch.arange(source.shape[axes[0]]), axes[0], len(source.shape)))
        pick = Pick(source, result, axes[0], positions.flatten())
        (moved,) = self._moved(steps, everywhere)
        if _along_its_axis_only(pick) and moved.equal(everywhere.index_select(pick.axis, pick.positions)):
            self.picks.append(pick)
            del self.labels[steps[0].outputs[0]], self.labels[steps[1].outputs[0]]

    def _concatenated(self, step: Step) -> bool:
        """Whether the step sets channels side by side, and not tokens or rows of the same channels."""
        shape, labelled = step.outputs[0].shape, [self.labels[x] for x in step.inputs if x in self.labels]
        if not any(step.inputs[0].shape[axis] != shape[axis] for labels in labelled for axis in axes_of(labels)):
            return False
        self.ledger.hold(fixed := self.ledger.new(1), step.operator)
        parts = [self.labels.get(value, fixed).expand(value.shape) for value in step.inputs]
        self.labels[step.outputs[0]] = compact(step.redo(*parts)[0])
        return True

    def _through_operator(self, step: Step) -> None:
        labelled = [self.labels[value] for value in step.inputs if value in self.labels]
        sizes = {(axis, labels.shape[axis]) for labels in labelled for axis in axes_of(labels)}
        ends = {key: end for key in sizes if (end := self._end_of(step, *key))}
        if not ends and step.kind.lower() in _STATISTICS:
            return
        parts = []
        for value in step.inputs:
            surviving = {axis: end for (axis, size), end in ends.items() if spans(value, axis, size)}
            if surviving and value not in self.labels:
                self._label_constant(value, set(surviving))
            if (labels := self.labels.get(value)) is None:
                if surviving:
                    self.ledger.hold(fixed := self.ledger.new(1), step.operator)
                    parts.append(along(fixed, 0, len(step.outputs[0].shape)))
                continue
            labels = self.ledger.mix(labels, set(axes_of(labels)) - set(surviving), step.operator)
            if surviving:
                parts.append(_rearranged(labels, surviving, len(step.outputs[0].shape)))
        if parts:
            self.labels |= dict.fromkeys(step.outputs, self.ledger.tie(*parts))

    def _end_of(self, step: Step, axis: int, size: int) -> int | None:
        # These spell out a width, which a cut then corrects.
        if step.kind.lower() in _NORMS or (step.kind == "Resize" and step.outputs[0].shape[axis] == size):
            return axis
        return surviving_axis(step, axis, size, self.tape.device)

    def _label_constant(self, value: Value, axes: set[int]) -> None:
        """A layer scale, a class token or the like meets channels: find the stored axis that runs along them."""
        steps: list[Step] = []
        stored = value
        while (step := self.tape.makers.get(stored)) and step.inputs and step.kind != "Shape":
            steps.insert(0, step)
            stored = next((x for x in step.inputs if x.shape.numel() > 1), step.inputs[0])
        owner = stored.stored.rpartition(".")[0]
        if stored.stored not in self._saved or isinstance(self.model.get_submodule(owner), LAYERS):
            return
        if value.constant is None or stored in self.labels:
            return
        for axis in (axis for axis in reversed(range(len(stored.shape))) if stored.shape[axis] > 1):
            self.labels[stored] = along(self.ledger.new(stored.shape[axis]), axis, len(stored.shape))
            for step in steps:
                self._follow(step)
            if value in self.labels and set() < set(axes_of(self.labels[value])) <= axes:
                return
            for other in (stored, *(output for step in steps for output in step.outputs)):
                self.labels.pop(other, None)


def _along_its_axis_only(pick: Pick) -> bool:
    shape = list(pick.source.shape)
    shape[pick.axis] = len(pick.positions)
    return list(pick.result.shape) == shape


def _rearranged(labels: Tensor, ends: dict[int, int], rank: int) -> Tensor:
    """Labels for an output of this rank, in which each of their axes has become the one that `ends` gives."""
    axes, shape = axes_of(labels), [1] * rank
    for axis in axes:
        shape[ends[axis]] = labels.shape[axis]
    return labels.squeeze().permute(sorted(range(len(axes)), key=lambda index: ends[axes[index]])).reshape(shape)
