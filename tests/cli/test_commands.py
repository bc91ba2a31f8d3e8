import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from facekit.core.image import read_image
from facekit.runtime.model_file import ModelFile


def imported_by(*arguments):
    program = "import sys\nfrom facekit.cli.main import main\n"
    program += f"try: main({list(map(str, arguments))})\nfinally: print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )


def test_help_imports_no_runtime():
    assert not imported_by("--help") & {"numpy", "cv2", "onnx", "onnxruntime", "openvino", "torch"}


@pytest.mark.usefixtures("with_models")
class TestWithModels:
    def test_a_warm_verify_imports_neither_torch_nor_onnx(self, facekit, portrait):
        assert facekit("verify", portrait, portrait).status == 0
        modules = imported_by("verify", portrait, portrait)
        assert "same" in modules and not modules & {"torch", "onnx", "matplotlib"}

    def test_verify_statuses(self, facekit, portraits, tmp_path):
        first, second, *_ = portraits.values()
        same, different = (
            facekit("verify", first[0], first[1], "--json"),
            facekit("verify", first[0], second[0], "--json"),
        )
        assert (same.status, same.json["same"], different.status, different.json["same"]) == (
            0,
            True,
            1,
            False,
        )
        assert different.json["similarity"] < same.json["threshold"] < same.json["similarity"]
        Image.new("RGB", (200, 200)).save(tmp_path / "dark.png")
        facekit("verify", "dark.png", "dark.png").refused("dark.png", "no face")
        facekit("verify", first[0], "gone.jpg").refused("gone.jpg")
        facekit("verify", first[0], first[1], "--model", first[0]).refused(first[0], "not an ONNX file")
        facekit("verify", first[0], first[1], "--runtime", "fast").refused("openvino")

    def test_one_bad_file_does_not_stop_a_folder(self, facekit, portrait, tmp_path):
        (tmp_path / "in").mkdir()
        for name in ("a.jpg", "c.JPEG"):
            shutil.copy(portrait, tmp_path / "in" / name)
        (tmp_path / "in/b.jpg").write_bytes(portrait.read_bytes()[:3000])
        (tmp_path / "in/d.mp4").write_bytes(b"no video")
        detected = facekit("detect", "in", "--json", "--draw", "drawn")
        assert detected.status == 2 and [line.split(":")[1] for line in detected.err.splitlines()] == [
            " in/b.jpg",
            " in/d.mp4",
        ]
        assert [(line["path"], len(line["faces"])) for line in detected.lines] == [
            ("in/a.jpg", 1),
            ("in/c.JPEG", 1),
        ]
        x1, y1, x2, _ = map(round, detected.lines[0]["faces"][0]["box"])
        red, green, _ = read_image("drawn/a.jpg.faces.jpg")[y1, x1:x2].mean(0)
        assert green > red + 50
        assert facekit("embed", "in", "--out", "faces.npz").status == 2
        stored = np.load("faces.npz")
        assert stored["paths"].tolist() == ["in/a.jpg", "in/c.JPEG"] and stored["embeddings"].shape == (
            2,
            128,
        )

    def test_a_gallery_from_folders(self, facekit, portraits, tmp_path):
        for name, photos in portraits.items():
            (tmp_path / "people" / name).mkdir(parents=True)
            shutil.copy(photos[0], tmp_path / "people" / name)
        facekit("identify", "g.db", photos[1]).refused("g.db", "no such gallery")
        assert facekit("enroll", "g.db", "people").status == 0
        assert facekit("gallery", "list", "g.db", "--json").json == dict.fromkeys(portraits, 1)
        assert facekit("identify", "g.db", photos[1], "--json").json["faces"][0]["name"] == name
        assert facekit("gallery", "remove", "g.db", name).status == 0
        assert facekit("identify", "g.db", photos[1], "--json").json["faces"][0]["name"] is None
        assert "3 photos" in facekit("gallery", "migrate", "g.db").out

    def test_lfw_from_crops_and_from_photos(self, facekit, lfw, edgeface, monkeypatch):
        monkeypatch.setenv("FACEKIT_MODEL", str(edgeface))

        def accuracy(pairs, *images):
            return facekit("evaluate", "--pairs", lfw / pairs, "--images", *images, "--json").json["accuracy"]

        assert accuracy("pairs.txt", lfw / "crops", "--aligned") >= 0.994
        assert (
            accuracy("pairs-folds-1-2.txt", lfw / "photos")
            >= accuracy("pairs-folds-1-2.txt", lfw / "crops", "--aligned") - 0.005
        )

    def test_a_report_keeps_names_as_text(self, facekit, recogniser, att, tmp_path):
        name = '<script>"$\\x$'
        ModelFile.open(recogniser).with_card(name=name).save("odd.onnx")
        shutil.copytree(att, tmp_path / name)
        outcome = facekit(
            "evaluate",
            "--model",
            recogniser,
            "odd.onnx",
            "--images",
            name,
            "--aligned",
            "--flip",
            "--report",
            "r.html",
            "--json",
        )
        assert [model["model"] for model in outcome.json["models"]] == ["mobilefacenet", name]
        page = (tmp_path / "r.html").read_text()
        assert (
            "<script" not in page
            and "&lt;script&gt;" in page
            and "http" not in page.replace("http-equiv", "").split("<body>")[0]
        )
        assert page.count('src="data:image') == page.count("src=") == 1 + 2 * (1 + 16)

    def test_calibrate_stores_a_threshold_or_says_why_not(self, facekit, uncalibrated, att):
        shutil.copy(uncalibrated, "m.onnx")
        facekit("calibrate", "--model", "m.onnx", "--images", att, "--aligned", "--far", "1e-6").refused(
            "needs 2,450 people"
        )
        outcome = facekit("calibrate", "--model", "m.onnx", "--images", att, "--aligned", "--far", "0.02", "--json")
        stored = ModelFile.open("m.onnx").card.calibration
        assert (stored.far, stored.threshold, stored.people) == (0.02, outcome.json["threshold"], 20)

    @pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
    def test_bench_counts_and_profiles(self, facekit, tmp_path, runtime):
        facts = facekit("bench", "--profile", "p.json", "--runtime", runtime, "--json").json
        assert facts["macs"] == 189_408_256 and facts["latency_ms"] > 0
        layers = json.loads((tmp_path / "p.json").read_text())["layers"]
        assert len(layers) == 50 and min(layers.values()) > 0

    def test_prepare_lists_rejects_and_resumes(self, facekit, portrait, tmp_path):
        (tmp_path / "raw/ann").mkdir(parents=True)
        shutil.copy(portrait, "raw/ann/1.jpg")
        Image.new("RGB", (99, 99)).save("raw/ann/1.png")
        assert facekit("prepare", "raw", "crops", "--json").json == {
            "aligned": 1,
            "rejects": {"raw/ann/1.png": "raw/ann/1.png: no face found"},
        }
        written = (tmp_path / "crops/ann/1.jpg").stat().st_ino
        assert (
            facekit("prepare", "raw", "crops").status == 0 and (tmp_path / "crops/ann/1.jpg").stat().st_ino == written
        )
        facekit("prepare", "crops", "raw").refused("raw", "did not write")


def test_import_checks_the_preset(facekit, shared):
    source = shared / "data/models/det_500m.onnx"
    facekit("import", source, "--preset", "yunet", "--out", "d.onnx").refused(source, "9 outputs")
    facekit("bench", "--model", source).refused("facekit import")


def test_bad_usage_is_one_line(facekit):
    facekit("frobnicate").refused("frobnicate")
    facekit("detect", "a.jpg", "--detector", "gone.onnx").refused("gone.onnx")
    facekit("verify", "a.jpg").refused("required")
