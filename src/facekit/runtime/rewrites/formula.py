"""Small expressions that can be both found in a graph and written into one, so a rewrite and its inverse share them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from facekit.runtime.rewrites.editor import Editor, attributes


class Op:
    """An operator on terms. A term is another Op, a variable's name, a number, or a tuple of integers."""

    def __init__(self, operator: str, *terms: "Term", **settings: Any) -> None:
        self.operator, self.terms, self.settings = operator, terms, settings

    def __add__(self, other: "Term") -> "Op":
        return Op("Add", self, other)

    def __mul__(self, other: "Term") -> "Op":
        return Op("Mul", self, other)


Term = Op | str | float | tuple[int, ...]
# The graph's value for each variable, and for each Op that has been met, since one may be used twice.
Bindings = dict[Term, str]


def find(editor: Editor, formula: Op, node: onnx.NodeProto) -> Bindings | None:
    """The variables' values, if `node` is the last step of `formula`."""
    return next(_node_matches(editor, formula, node, {}), None)


def write(editor: Editor, formula: Op, values: Bindings, output: str = "") -> str:
    inputs: list[str | np.ndarray] = []
    for term in formula.terms:
        if isinstance(term, Op) and term not in values:
            values[term] = write(editor, term, values)
        inputs.append(values[term] if isinstance(term, Op | str) else np.array(term))
    return editor.add(formula.operator, *inputs, output=output, **formula.settings)


def _node_matches(editor: Editor, formula: Op, node: onnx.NodeProto, bound: Bindings) -> Iterator[Bindings]:
    if (node.op_type, len(node.input)) != (formula.operator, len(formula.terms)):
        return
    if attributes(node) != formula.settings:
        return
    for inputs in [node.input, node.input[::-1]] if node.op_type in ("Add", "Mul") else [node.input]:
        options = [bound]
        for term, name in zip(formula.terms, inputs, strict=True):
            options = [more for option in options for more in _matches(editor, term, name, option)]
        yield from options


def _matches(editor: Editor, term: Term, name: str, bound: Bindings) -> Iterator[Bindings]:
    if term in bound:
        yield from [bound] if bound[term] == name else []
    elif isinstance(term, str):
        yield bound | {term: name}
    elif not isinstance(term, Op):
        yield from [bound] if editor.holds(name, term) else []
    elif node := editor.producer(name, term.operator, private=False):
        yield from _node_matches(editor, term, node, bound | {term: name})
