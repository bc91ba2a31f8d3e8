import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not os.environ.get("FACEKIT_BASE_VENV"), reason="needs the base install that .ci/run makes")
def test_the_base_install_works_without_torch(recogniser, mtcnn, portraits, att, tmp_path):
    def run(program, *arguments):
        command = [Path(os.environ["FACEKIT_BASE_VENV"], "bin", program), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "No module named 'torch'" in run("python", "-c", "import torch").stderr
    photos = next(iter(portraits.values()))[:2]
    assert run("facekit", "verify", *photos, "--model", recogniser, "--detector", mtcnn).stdout.startswith(
        "same person"
    )
    for command in (
        ("evaluate", "--model", recogniser, "--images", att, "--aligned", "--report", "report.html"),
        ("export", recogniser, "--int8", "--images", att, "--min-agreement", "0.9", "--out", "int8.onnx"),
        ("bench", "--model", recogniser, "--profile", "profile.json"),
    ):
        outcome = run("facekit", *command)
        assert outcome.returncode == 0, outcome.stderr
    refused = run("facekit", "train")
    assert refused.returncode == 2 and "`train` extra" in refused.stderr
