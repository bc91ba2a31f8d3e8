import onnx
import pytest
from onnx import helper

from facekit import FacekitError
from facekit.export.to_onnx import check_against_torch, to_onnx
from facekit.network import Network
from facekit.runtime.model_file import ModelFile


@pytest.mark.parametrize(("family", "output"), [("scrfd", 0), ("scrfd", 2), ("yunet", 3), ("yunet", 11)])
def test_one_dead_output_of_a_detector_fails_the_check(request, family, output):
    network = Network.load(request.getfixturevalue(family))
    model = to_onnx(network).parse()
    name = model.graph.output[output].name
    next(node for node in model.graph.node if name in node.output).output[0] = "alive"
    model.graph.node.append(helper.make_node("Sub", ["alive", "alive"], [name]))
    onnx.checker.check_model(model)
    with pytest.raises(FacekitError, match="differs from torch"):
        check_against_torch(ModelFile.in_memory(model, network.card), network)
