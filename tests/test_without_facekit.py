"""The program in the guide to shipping without facekit, against facekit itself."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from facekit import Pipeline
from facekit.core.image import read_image
from facekit.runtime.model_file import ModelFile

GUIDE = Path(__file__).parents[1] / "docs/guides/without-facekit.md"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "verify.py").write_text(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
    return tmp_path / "verify.py"


@pytest.mark.parametrize("card", [{}, {"colour": "BGR", "mean": (110, 120, 135), "std": (120, 130, 140)}])
def test_it_gives_our_embeddings(program, card, edgeface, yunet, portraits, tmp_path):
    ModelFile.open(edgeface).with_card(**card).save(tmp_path / "model.onnx")
    theirs, ours = runpy.run_path(program), Pipeline(tmp_path / "model.onnx", yunet, precision="fp32")
    recogniser, detector = theirs["Model"](tmp_path / "model.onnx"), theirs["Model"](yunet)
    for photo, *_ in portraits.values():
        (face, expected), rgb = ours.embed_subject(photo), read_image(photo)
        assert theirs["embed"](recogniser, rgb, face.landmarks) @ expected >= 0.9999
        assert theirs["embed"](recogniser, rgb, theirs["find_landmarks"](detector, rgb)) @ expected >= 0.85
    with pytest.raises(ValueError, match="more than one"):
        theirs["find_landmarks"](detector, rgb[:, [*range(rgb.shape[1])] * 2])


def test_it_decides_as_we_do_with_no_facekit(program, facekit, recogniser, yunet, portraits):
    assert facekit("export", recogniser, "--out", "recogniser.onnx").status == 0
    shutil.copy(yunet, "detector.onnx")
    program.write_text(f"import sys\nsys.modules['facekit'] = sys.modules['onnx'] = None\n{program.read_text()}")
    (a, b, _), (stranger, *_) = list(portraits.values())[:2]
    for other, verdict in ((b, "same person"), (stranger, "different people")):
        assert subprocess.check_output([sys.executable, program, a, other], text=True).startswith(verdict)
