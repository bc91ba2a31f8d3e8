"""arcface_torch's own files, against what its own code makes of them.

For each of its networks, arcface-torch.json has the names and shapes of the `state_dict` in order, and the start of the
embedding that InsightFace's code (commit 7fadd420) gave for `picture()` with the values of `weights()`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from facekit.network import Network


def weights(shapes):
    def value(name, shape):
        noise = torch.tensor(
            np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape), dtype=torch.float32
        )
        if name.endswith("num_batches_tracked"):
            return torch.tensor(1)
        if len(shape) > 1:
            return noise * (2.5 / noise[0].numel()) ** 0.5
        return 0.75 + noise / 4 if name.endswith(("running_var", "weight")) else noise / 10

    return {name: value(name, shape) for name, shape in shapes.items()}


def picture():
    return torch.tensor(np.random.RandomState(0).uniform(-1, 1, (1, 3, 112, 112)), dtype=torch.float32)


@pytest.mark.parametrize("kind", ["r18", "mbf", "mbf_stacked", "vit"])
def test_its_files_give_its_embeddings(tmp_path, kind):
    recorded = json.loads(Path(__file__).with_name("arcface-torch.json").read_text())[kind]
    saved = weights(recorded["shapes"])
    if kind == "r18":
        # As its training loop saves one under DDP.
        saved = {"state_dict_backbone": {f"module.{name}": x for name, x in saved.items()}, "epoch": 3}
    torch.save(saved, tmp_path / "backbone.pt")
    Network.load(tmp_path / "backbone.pt").save(tmp_path / "ours.ckpt")
    found = Network.load(tmp_path / "ours.ckpt").module(picture())[0, :16]
    assert found.tolist() == pytest.approx(recorded["embedding"], abs=2e-4)
