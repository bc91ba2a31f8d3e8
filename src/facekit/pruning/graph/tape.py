"""One forward pass written down step by step, in the same form for an ONNX graph and for any other torch module."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from facekit.models.onnx_graph.edits import Node
from facekit.models.onnx_graph.module import OnnxGraph, run_node
from facekit.pruning.probe import evaluating

# Each call of these is one step, whatever it does inside.
LAYERS = nn.Conv2d | nn.Linear | _BatchNorm | nn.PReLU
# What a model or an operator raises when its code does not suit the shapes that a trial gave it.
RUN_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, AttributeError, TypeError)
# These give no tensor, yet the model may go on to use what they read.
_ESCAPES = {"numpy", "tolist", "item", "array"}


@dataclass(eq=False)
class Value:
    shape: torch.Size
    dtype: torch.dtype
    # Held only if it is the same for every picture.
    constant: Tensor | None
    # The parameter or buffer that it is, by its name in the model's state.
    stored: str = ""
    # Its name in an ONNX graph.
    name: str = ""


@dataclass(eq=False)
class Step:
    # An ONNX operator, or a torch function without its underscores.
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    # Does the same to other tensors.
    redo: Callable[..., list[Tensor]]
    # The layer, if the step is a call of one of `LAYERS`.
    layer: str = ""
    # The torch modules that were running, from the outermost on.
    within: tuple[str, ...] = ()
    node: Node = field(default_factory=dict)

    @property
    def operator(self) -> str:
        return self.kind[:1].upper() + self.kind[1:]


class Tape:
    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.steps: list[Step] = []
        self.device = example.device
        self._values = WeakIdKeyDictionary()
        self._stored = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
        self._values[example] = Value(example.shape, example.dtype, None)
        with evaluating(model), torch.no_grad():
            output = self._run_graph(model, example) if isinstance(model, OnnxGraph) else self._run(model, example)
        self.results = [self._value(x) for x in _tensors(output)]
        self.makers = {value: step for step in self.steps for value in step.outputs}
        self.readers: dict[Value, list[Step]] = defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                self.readers[value].append(step)

    def leading_to(self, values: Iterable[Value], without: Step | None = None) -> set[Step]:
        """The steps that it takes to make these values, if those of `without` were given."""
        found, waiting = set(), list(values)
        while waiting:
            if (step := self.makers.get(waiting.pop())) and step not in found and step is not without:
                found.add(step)
                waiting += step.inputs
        return found

    def add(self, kind: str, inputs: list[Tensor], outputs: list[Tensor], redo: Any, **facts: Any) -> Step:
        read = [self._value(x) for x in inputs]
        constant = kind == "Shape" or all(value.constant is not None for value in read)
        self.steps.append(
            Step(kind, read, [Value(x.shape, x.dtype, x if constant else None) for x in outputs], redo, **facts)
        )
        # A step that works in place makes a new value of the same tensor.
        for tensor, value in zip(outputs, self.steps[-1].outputs, strict=True):
            self._values[tensor] = value
        return self.steps[-1]

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value(tensor.shape, tensor.dtype, tensor, self._stored.get(id(tensor), ""))
        return self._values[tensor]

    def _run_graph(self, graph: OnnxGraph, example: Tensor) -> Any:
        def see(node: Node, inputs: list[Tensor | None], result: Any) -> tuple[Tensor, ...]:
            layer = graph.get_submodule(node["layer"]) if "layer" in node else None
            if isinstance(layer, nn.LayerNorm):
                inputs = [*inputs, *layer.parameters()]
            # An operator may hand back the very tensor that it was given, which is still needed under its old name.
            outputs = [x.detach() for x in _tensors(result)][: len(node["outputs"])]
            name = node["layer"] if isinstance(layer, LAYERS) else ""
            run = (lambda given: graph.get_submodule(name)(*given)) if name else partial(run_node, node, graph.opset)
            redo = _with_other_tensors(run, (inputs,), {})
            step = self.add(node["op"], _tensors(inputs), outputs, redo, layer=name, node=node)
            for values, names in ((step.inputs, filter(None, node["inputs"])), (step.outputs, node["outputs"])):
                for value, value_name in zip(values, names, strict=False):
                    value.name = value_name
            return tuple(outputs)

        return graph(example, see)

    def _run(self, model: nn.Module, example: Tensor) -> Any:
        recorder = _Recorder(self)
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(recorder.enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(recorder.leave, name)))
            with recorder:
                return model(example)


class _Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.running: list[str] = []
        self.layer: str | None = None

    def enter(self, name: str, module: nn.Module, _: Any) -> None:
        self.running.append(name)
        if self.layer is None and isinstance(module, LAYERS):
            self.layer = name

    def leave(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if name == self.layer:
            redo, within = _with_other_tensors(module, inputs, {}), tuple(self.running)
            self.tape.add(type(module).__name__, _tensors(inputs), _tensors(output), redo, layer=name, within=within)
            self.layer = None
        self.running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = getattr(func, "__name__", "").strip("_")
        outputs = _tensors(args[0] if kind == "setitem" else result)
        if self.layer is None and (outputs or kind in _ESCAPES):
            redo = _with_other_tensors(func, args, kwargs or {})
            self.tape.add(kind, _tensors((args, kwargs)), outputs, redo, within=tuple(self.running))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _with_other_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., list[Tensor]]:
    """The call with gaps for its tensors, so that it holds none of them in memory."""
    leaves, layout = tree_flatten((args, kwargs))
    leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def redo(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if x is Tensor else x for x in leaves], layout)
        return _tensors(function(*args, **kwargs))

    return redo
