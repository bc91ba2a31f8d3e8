"""GELU as one polynomial, and back.

`gelu(x) = x (1 + erf(x / sqrt 2)) / 2`. Runtimes approximate erf with an exponential and a division, which in a small
ConvNeXt-like model take a sixth of the time. Multiplications and additions alone are faster, where the runtime
compiles them into one loop. The result is within `1e-5 * max(1, |x|)` of GELU: no other rewrite of a float model has
an error above that of float rounding.
"""

import functools
import math

import numpy as np
import onnx

from facekit.runtime.onnx_shapes import opset_of
from facekit.runtime.rewrites.editor import Editor
from facekit.runtime.rewrites.formula import Op, find, write

# Beyond this, GELU is x or 0 to within the polynomial's error.
LIMIT = 4.5
# With t clipped to the limit and u = 2 (t / LIMIT)² - 1, erf(t / sqrt 2) / 2 is t times this polynomial in u, lowest
# power first. It is a least-squares fit at Chebyshev nodes, held to 1/2 at the limit.
COEFFICIENTS = (
    0.156905888,
    -0.0771828866,
    0.0546437282,
    -0.0402848006,
    0.0288202471,
    -0.0182834669,
    0.00972301447,
    -0.00637531751,
    0.00492283575,
    -0.00177813124,
)

_ERF = Op("Erf", Op("Div", "x", math.sqrt(2))) + 1.0
# As torch's two exporters and others spell it.
SPELLINGS = [
    Op("Mul", "x", _ERF) * 0.5,
    Op("Mul", "x", _ERF * 0.5),
    Op("Mul", "x", 0.5) * _ERF,
    Op("Gelu", "x"),
    Op("Gelu", "x", approximate=b"none"),
]


def _polynomial() -> Op:
    clipped = Op("Clip", "x", -LIMIT, LIMIT)
    u = clipped * clipped * (2 / LIMIT**2) + -1.0
    # Pairs of terms are independent of each other, which halves the chain that the processor must wait for.
    squared, pairs = u * u, [u * odd + even for even, odd in np.reshape(COEFFICIENTS, (-1, 2)).tolist()]
    return (functools.reduce(lambda total, pair: total * squared + pair, pairs[::-1]) * clipped + 0.5) * "x"


def _rough_polynomial() -> Op:
    """A minimax fit with half the terms, within 0.0012 of GELU: less than the step to which int8 then rounds it."""
    clipped = Op("Clip", "x", -3.4, 3.4)
    square = clipped * clipped
    highest, *rest = 1.060081e-05, -0.000416241089, 0.00672118155, -0.0598376181, 0.394308454
    series = functools.reduce(lambda total, term: (total + term) * square, rest[:-1], square * highest) + rest[-1]
    return (series * clipped + 0.5) * "x"


POLYNOMIAL, ROUGH_POLYNOMIAL = _polynomial(), _rough_polynomial()


def gelu_to_polynomial(model: onnx.ModelProto, polynomial: Op = POLYNOMIAL) -> bool:
    # Before opset 11, Clip takes its limits as attributes.
    return opset_of(model) >= 11 and Editor(model).sweep(functools.partial(_replace, SPELLINGS, polynomial))


def polynomial_to_gelu(model: onnx.ModelProto) -> bool:
    return Editor(model).sweep(functools.partial(_replace, [POLYNOMIAL], SPELLINGS[0]))


def gelu_to_operator(model: onnx.ModelProto) -> bool:
    """For torch, which has one kernel for it. ONNX itself knows the operator only from opset 20."""
    return Editor(model).sweep(functools.partial(_replace, SPELLINGS, Op("Gelu", "x")))


def operator_to_gelu(model: onnx.ModelProto) -> bool:
    return opset_of(model) < 20 and Editor(model).sweep(functools.partial(_replace, [Op("Gelu", "x")], SPELLINGS[0]))


def _replace(old: list[Op], new: Op, editor: Editor, node: onnx.NodeProto) -> bool:
    found = next(filter(None, (find(editor, formula, node) for formula in old)), None)
    if found:
        write(editor, new, {"x": found["x"]}, node.output[0])
    return bool(found)
