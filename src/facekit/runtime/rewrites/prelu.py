"""PReLU as depthwise convolutions and ReLU, and back.

ONNX Runtime computes convolutions on x86 in a layout of blocked channels. It has no PReLU for that layout, so it
reorders the whole feature map before and after each one, and its PReLU is itself slow. But

    prelu(x) = a x + (1 - a) relu(x)

and a scale for each channel is a 1x1 depthwise convolution, into which it also fuses the ReLU or the sum after it.
Where no slope is above 1, `1 - a` moves inside the ReLU, which saves a pass over the feature map. Where a depthwise
convolution also makes `x`, scaled copies of that convolution take the place of the 1x1 ones, which saves another.
"""

import numpy as np
import onnx

from facekit.runtime.rewrites.editor import Editor, attributes, per_channel
from facekit.runtime.rewrites.folding import fold_into_convolutions


def split_prelu(model: onnx.ModelProto) -> bool:
    if not any(node.op_type == "PRelu" for node in model.graph.node):
        return False
    return fold_into_convolutions(model) | Editor(model).sweep(_split)


def join_prelu(model: onnx.ModelProto) -> bool:
    return Editor(model).sweep(_join)


def _split(editor: Editor, node: onnx.NodeProto) -> bool:
    stored = editor.constant(node.input[1]) if node.op_type == "PRelu" else None
    if stored is None or stored.size == 1 or (slopes := per_channel(stored, stored.size)) is None:
        return False
    source, convolution = node.input[0], editor.producer(node.input[0], "Conv")
    layer = editor.layer(convolution)
    inside = slopes.max() <= 1
    copied = convolution if inside and layer and layer[0].shape[1] == 1 else None

    def scaled(value: str, scale: np.ndarray, heir: bool = False) -> str:
        if not (copied and layer):
            return editor.add("Conv", value, scale.reshape(-1, 1, 1, 1), group=len(scale), kernel_shape=[1, 1])
        # A layer is known by the names of its node and its weights, which pass to one of the copies.
        weights = editor.weight((layer[0].T * scale).T, copied.input[1] if heir else "")
        name = copied.name if heir else ""
        return editor.add("Conv", copied.input[0], weights, layer[1] * scale, name=name, **attributes(copied))

    bent = editor.add("Relu", scaled(source, 1 - slopes)) if inside else scaled(editor.add("Relu", source), 1 - slopes)
    editor.add("Add", scaled(source, slopes, heir=True), bent, output=node.output[0], name=node.name)
    return True


def _join(editor: Editor, node: onnx.NodeProto) -> bool:
    straight = editor.producer(node.input[0], "Conv") if node.op_type == "Add" else None
    if not straight or not (last := editor.producer(node.input[1], "Conv", "Relu")):
        return False
    first = editor.producer(last.input[0], "Relu" if last.op_type == "Conv" else "Conv")
    if not first or first.input[0] != straight.input[0]:
        return False
    inside = first.op_type == "Conv"
    bent = first if inside else last
    a, b = editor.layer(straight), editor.layer(bent)
    if not a or not b or a[0].shape != b[0].shape or a[0].ndim != 4 or attributes(straight) != attributes(bent):
        return False
    # The two are `slope` and `1 - slope` times one convolution, so they add up to it.
    weights, bias = a[0] + b[0], a[1] + b[1]
    part, whole = (np.c_[w.reshape(len(w), -1), c].astype(np.float64) for w, c in (a, (weights, bias)))
    slopes = (part * whole).sum(1) / np.maximum(np.square(whole).sum(1), 1e-300)
    alike = np.abs(part - slopes[:, None] * whole).max(1) <= 1e-5 * np.abs(part).max(1) + 1e-30
    only_scales = attributes(straight) == {"group": len(bias), "kernel_shape": [1, 1]} and np.allclose(whole, [1, 0])
    if not alike.all() or (slopes.max() > 1 + 1e-6 if inside else not only_scales):
        return False
    if not only_scales:
        editor.set_input(straight, 1, weights)
        editor.set_input(straight, 2, bias)
    source = straight.input[0] if only_scales else straight.output[0]
    editor.add("PRelu", source, slopes.reshape(-1, 1, 1), output=node.output[0], name=node.name)
    return True
