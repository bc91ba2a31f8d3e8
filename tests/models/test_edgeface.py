import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from facekit import FacekitError
from facekit.core.image import read_image
from facekit.inference.embedder import Embedder
from facekit.models.backbones.edgeface import EdgeFace
from facekit.network import Network
from facekit.runtime.engine import Compute
from facekit.tasks.recognition.probe import embed_crops


@pytest.fixture(scope="module")
def faces(lfw, edgeface):
    """Some crops, and what the ONNX file gives for them."""
    files = sorted((lfw / "crops/Aaron_Peirsol").iterdir())
    embedder = Embedder(edgeface, Compute(runtime="onnxruntime", precision="fp32"))
    return files, embedder.embed(np.stack([read_image(file) for file in files]))


def test_the_published_weights_give_the_onnx_file_s_embeddings(shared, faces, tmp_path):
    Network.load(shared / "data/models/edgeface_xxs.safetensors").save(tmp_path / "ours.ckpt")
    np.testing.assert_allclose(embed_crops(Network.load(tmp_path / "ours.ckpt"), faces[0]), faces[1], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_the_authors_8_bit_files_are_read_as_floats(shared, faces, tmp_path):
    module = EdgeFace()
    module.model.load_state_dict(load_file(shared / "data/models/edgeface_xxs.safetensors"))
    torch.save(torch.quantization.quantize_dynamic(module, {torch.nn.Linear}).state_dict(), tmp_path / "q.pt")
    assert (embed_crops(Network.load(tmp_path / "q.pt"), faces[0]) * faces[1]).sum(1).min() > 0.99


# The sizes are those of the authors' table.
@pytest.mark.parametrize(("variant", "ratio", "millions"), [("xs", 0.6, 1.77), ("s", 0.5, 3.65)])
def test_low_rank_variants_have_their_published_sizes_and_are_known_by_their_weights(
    tmp_path, variant, ratio, millions
):
    module, images = EdgeFace(variant=variant, rank_ratio=ratio).eval(), torch.randn(1, 3, 32, 32)
    assert round(sum(map(torch.numel, module.parameters())) / 1e6, 2) == millions
    assert {"model.head.fc.linear2.bias", "model.stages.1.blocks.2.xca.qkv.linear1.weight"} < set(module.state_dict())
    torch.save(module.state_dict(), tmp_path / "edgeface.pt")
    assert Network.load(tmp_path / "edgeface.pt").module(images).equal(module(images))


def test_half_a_safetensors_file_is_refused_by_name(shared, tmp_path):
    (tmp_path / "half.safetensors").write_bytes((shared / "data/models/edgeface_xxs.safetensors").read_bytes()[:99_999])
    with pytest.raises(FacekitError, match=r"half\.safetensors: .*cut short"):
        Network.load(tmp_path / "half.safetensors")
