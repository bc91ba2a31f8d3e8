"""The torch side of each operator against ONNX's own node tests, and against ONNX Runtime where those have gaps."""

import importlib
import itertools
import json
import pkgutil

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from facekit.models.onnx_graph import module as graph_module
from facekit.models.onnx_graph.module import OnnxGraph
from facekit.models.onnx_graph.operators import OPERATORS
from facekit.models.onnx_graph.reader import read_graph
from facekit.models.onnx_graph.writer import write_graph
from facekit.runtime.onnx_run import runner

IMPLEMENTED = [*OPERATORS, "BatchNormalization"]
TYPES = ("float32", "float64", "int32", "int64", "bool")
# These variants are left to ONNX's reference code.
NOT_IN_TORCH = ("training", "argmax", "tf_crop_and_resize", "not_larger", "not_smaller")
# Here ONNX Runtime departs from ONNX's expected values, and we follow the runtime that runs the export.
AS_THE_RUNTIME = (
    "downsample_scales_linear_align_corners",
    "downsample_scales_cubic_align_corners",
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


def cases_of(operator):
    """Importing a file of cases computes them, and all the files together would take long."""
    for file in pkgutil.iter_modules(node_cases.__path__):
        if file.name.replace("_", "") in (operator.lower(), operator.lower().removesuffix("alization")):
            importlib.import_module(f"{node_cases.__name__}.{file.name}")
    return [
        case
        for case in node_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator]
        and "_expanded" not in case.name
        and all(str(value.dtype) in TYPES for values in arrays_of(case) for value in values)
        and arrays_of(case)[0][0].size
    ]


def arrays_of(case):
    """Its inputs and its expected outputs."""
    return [
        [
            numpy_helper.to_array(x)
            if isinstance(x, TensorProto)
            else np.asarray(x, None if hasattr(x, "dtype") else object)
            for x in values
        ]
        for values in case.data_sets[0]
    ]


def one_node_model(node, inputs, opset):
    """The reader wants a picture, so the node's first input is made from one. The others are constants."""
    first, *names = filter(None, node.input)
    nodes = [
        helper.make_node("Reshape", ["picture", "its_shape"], ["shaped"], allowzero=1 if opset >= 14 else None),
        helper.make_node("Cast", ["shaped"], [first], to=helper.np_dtype_to_tensor_dtype(inputs[0].dtype)),
        node,
    ]
    constants = dict(zip(names, inputs[1:], strict=True)) | {"its_shape": np.array(inputs[0].shape, np.int64)}
    picture = np.asarray(inputs[0], np.float32).reshape(1, 1, 1, -1)
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("picture", TensorProto.FLOAT, picture.shape)],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)]), picture


def in_torch(model, picture):
    arguments, state = read_graph(model, picture.shape)
    module = OnnxGraph(**json.loads(json.dumps(arguments)))
    module.load_state_dict(state)
    return module.eval()


def assert_same(found, expected, name):
    for ours, theirs in zip(found if isinstance(found, tuple | list) else [found], expected, strict=True):
        ours = ours.detach().numpy() if isinstance(ours, torch.Tensor) else ours
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("operator", IMPLEMENTED)
def test_onnx_s_node_tests(operator, monkeypatch):
    left_to_onnx, run_foreign = [], graph_module.run_foreign
    monkeypatch.setattr(graph_module, "run_foreign", lambda *given: left_to_onnx.append(1) or run_foreign(*given))
    cases = cases_of(operator)
    assert cases
    for case in cases:
        # Not has never changed since opset 1, whose Reshape is of another form.
        (inputs, expected), opset = arrays_of(case), max(case.model.opset_import[0].version, 9)
        if case.name == "test_negative_pad_axes":
            inputs[-1] = inputs[-1].astype(np.int64)  # ONNX Runtime refuses its int32.
        model, picture = one_node_model(case.model.graph.node[0], inputs, opset)
        if case.name.endswith(AS_THE_RUNTIME):
            expected = runner(model)(picture)
        left_to_onnx.clear()
        module = in_torch(model, picture)
        assert_same(module(torch.tensor(picture)), expected, case.name)
        assert not left_to_onnx or any(word in case.name for word in NOT_IN_TORCH), case.name
        if operator in OPERATORS and len(module.nodes) == 3 and "layer" in module.nodes[-1]:
            # The same with weights that are computed, where no layer stands in.
            tensors = [torch.tensor(value) for value in inputs]
            assert_same(graph_module.run_node(module.nodes[-1], opset, tensors), expected, case.name)


NOTHING = np.zeros(0, np.float32)
RESIZES = [
    ("Resize", 13, [NOTHING, *amounts], {"mode": mode, "coordinate_transformation_mode": coordinates})
    for mode, coordinates, amounts in itertools.product(
        ["nearest", "linear", "cubic"],
        ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"],
        [[np.float32([1, 1, 2, 2])], [np.float32([1, 1, 0.6, 1.7])], [NOTHING, np.array([2, 3, 11, 5])]],
    )
]
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 3]}
OTHERS = [
    *(("Resize", 10, [np.float32([1, 1, 2, 1.5])], {"mode": mode}) for mode in ("nearest", "linear")),
    ("Resize", 11, [np.float32([0, 0, 0, 0, 1, 1, 1, 1]), np.float32([1, 1, 1.5, 3])], {}),
    ("AveragePool", 19, [], WINDOW | {"dilations": [2, 2], "pads": [1, 1, 1, 1]}),
    ("AveragePool", 19, [], WINDOW | {"pads": [0, 1, 1, 0], "count_include_pad": 1}),
    ("AveragePool", 11, [], WINDOW | {"auto_pad": "SAME_UPPER"}),
    ("MaxPool", 12, [], WINDOW | {"pads": [0, 1, 1, 0], "ceil_mode": 1}),
    ("Pad", 18, [np.array([1, 2, 3, 0]), np.float32(2), np.array([-1, 1])], {"mode": "reflect"}),
    ("Pad", 10, [], {"pads": [0, 0, 1, 2, 0, 0, -1, 0], "value": 1.5}),
    ("Slice", 13, [np.array([-1, 5]), np.array([-(2**63) + 1, 0]), np.array([1, 3]), np.array([-1, -2])], {}),
    ("Softmax", 11, [], {"axis": 2}),
    ("ReduceMean", 11, [], {}),
    ("LayerNormalization", 17, [np.arange(8, dtype=np.float32)], {"axis": 2}),
]


def test_variants_agree_with_onnx_runtime_and_pass_gradients():
    x = np.random.default_rng(0).normal(size=(2, 3, 7, 8)).astype(np.float32)
    for operator, opset, others, attributes in RESIZES + OTHERS:
        node = helper.make_node(operator, ["x", *(f"c{i}" for i in range(len(others)))], ["y"], **attributes)
        model, picture = one_node_model(node, [x, *others], opset)
        expected, module, name = runner(model)(picture), in_torch(model, picture), f"{operator} {attributes} {others}"
        found = module(torch.tensor(picture, requires_grad=True))
        assert_same(found, expected, name)
        assert found.grad_fn and "Foreign" not in found.grad_fn.name(), name
        module.results = {"y": found.ndim}
        assert_same(runner(write_graph(module, picture.shape))(picture), expected, name)
