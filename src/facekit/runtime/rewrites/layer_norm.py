"""LayerNorm over channels without transposing, and back.

ONNX's LayerNormalization takes the last axis, so models transpose around it. OpenVINO really moves the data for each
of those transposes, although it keeps channels last in memory anyway. Means over axis 1 need none.
"""

import functools

import numpy as np
import onnx

from facekit.runtime.onnx_shapes import opset_of
from facekit.runtime.rewrites.editor import Editor, attributes, per_channel
from facekit.runtime.rewrites.formula import Bindings, Op, find, write
from facekit.runtime.rewrites.pointwise import TO_FIRST, TO_LAST, channels_first

# The opset that brought LayerNormalization.
OPSET = 17


def layer_norm_to_means(model: onnx.ModelProto) -> bool:
    return Editor(model).sweep(functools.partial(_expand, _formula(opset_of(model))))


def means_to_layer_norm(model: onnx.ModelProto) -> bool:
    return opset_of(model) >= OPSET and Editor(model).sweep(functools.partial(_contract, _formula(opset_of(model))))


def _formula(version: int) -> Op:
    def mean(value: Op | str) -> Op:
        return Op("ReduceMean", value, (1,)) if version >= 18 else Op("ReduceMean", value, axes=[1])

    centred = Op("Sub", "x", mean("x"))
    return centred * Op("Reciprocal", Op("Sqrt", mean(centred * centred) + "epsilon")) * "gain" + "shift"


def _expand(formula: Op, editor: Editor, node: onnx.NodeProto) -> bool:
    back = node.op_type == "Transpose" and attributes(node).get("perm") == TO_FIRST
    norm = editor.producer(node.input[0], "LayerNormalization") if back else None
    if not norm or attributes(norm).get("axis", -1) not in (-1, 3) or not (layer := editor.layer(norm)):
        return False
    constants = {
        "epsilon": np.array(attributes(norm).get("epsilon", 1e-5)),
        "gain": layer[0].reshape(-1, 1, 1),
        "shift": layer[1].reshape(-1, 1, 1),
    }
    values: Bindings = {name: editor.weight(value, "") for name, value in constants.items()}
    write(editor, formula, values | {"x": channels_first(editor, norm.input[0])}, node.output[0])
    return True


def _contract(formula: Op, editor: Editor, node: onnx.NodeProto) -> bool:
    if not (found := find(editor, formula, node)):
        return False
    epsilon, gain, shift = (editor.constant(found[name]) for name in ("epsilon", "gain", "shift"))
    if epsilon is None or epsilon.size > 1 or gain is None or gain.size == 1 or gain.ndim != 3:
        return False
    channels = gain.size
    gain, shift = per_channel(gain, channels), per_channel(shift, channels)
    if gain is None or shift is None:
        return False
    last = editor.add("Transpose", found["x"], perm=TO_LAST)
    normalised = editor.add("LayerNormalization", last, gain, shift, axis=-1, epsilon=epsilon.item())
    editor.add("Transpose", normalised, output=node.output[0], perm=TO_FIRST)
    return True
