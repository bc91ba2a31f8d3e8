"""Linear layers on channels-last feature maps as 1x1 convolutions.

ConvNeXt-like blocks transpose a feature map, apply linear layers to its last axis and transpose it back. As
convolutions, those layers stay in the layout that the runtime prefers, and take their bias, scale and residual sum in.
There is nothing to undo: each convolution is the same layer under the same name.
"""

import onnx

from facekit.runtime.onnx_shapes import dimensions, image_input, shapes_at
from facekit.runtime.rewrites.editor import Editor, attributes
from facekit.runtime.rewrites.folding import fold_into_convolutions

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")
# Any size shows the ranks of a model that takes any.
ANY_SIDE = 128


def linear_to_convolution(model: onnx.ModelProto) -> bool:
    if not any(node.op_type == "MatMul" for node in model.graph.node):
        return False
    size = [side or ANY_SIDE for side in dimensions(image_input(model))[2:]]
    maps = {name for name, shape in shapes_at(model, (1, 3, *size)).items() if len(shape) == 4}
    # For a channels-last value, the same with channels first. Both are written, and what nothing reads is dropped.
    twins: dict[str, str] = {}

    def rule(editor: Editor, node: onnx.NodeProto) -> bool:
        if node.op_type == "Transpose" and attributes(node).get("perm") == TO_FIRST and node.input[0] in twins:
            editor.replace_with(node, twins[node.input[0]])
            return True
        if node.op_type == "MatMul" and node.input[0] in maps:
            twin = _convolution(editor, node, twins)
        else:
            twin = _elementwise(editor, node, twins)
        if twin:
            twins[node.output[0]] = twin
            editor.add("Transpose", twin, output=node.output[0], perm=TO_LAST)
        return bool(twin)

    if changed := Editor(model).sweep(rule):
        fold_into_convolutions(model)
    return changed


def channels_first(editor: Editor, value: str) -> str:
    transpose = editor.producer(value, "Transpose", private=False)
    if transpose and attributes(transpose).get("perm") == TO_LAST:
        return transpose.input[0]
    return editor.add("Transpose", value, perm=TO_FIRST)


def _convolution(editor: Editor, node: onnx.NodeProto, twins: dict[str, str]) -> str | None:
    if (matrix := editor.constant(node.input[1])) is None or matrix.ndim != 2:
        return None
    source = twins.get(node.input[0]) or channels_first(editor, node.input[0])
    weights = editor.weight(matrix.T[:, :, None, None], node.input[1])
    return editor.add("Conv", source, weights, name=node.name, kernel_shape=[1, 1])


def _elementwise(editor: Editor, node: onnx.NodeProto, twins: dict[str, str]) -> str | None:
    if node.op_type not in ELEMENTWISE or twins.keys().isdisjoint(node.input):
        return None
    constants = {name: editor.constant(name) for name in node.input if name not in twins}
    vectors = {name: value for name, value in constants.items() if value is not None and value.ndim <= 1}
    if len(vectors) < len(constants):
        return None
    inputs = [twins.get(x) or (x if vectors[x].size == 1 else vectors[x].reshape(-1, 1, 1)) for x in node.input]
    return editor.add(node.op_type, *inputs, name=node.name, **attributes(node))
