import hashlib
import shutil
from dataclasses import replace

from facekit.zoo import catalogue


def test_the_default_models_enrol_and_identify_with_no_set_up(facekit, shared, portraits, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEKIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache/zoo").mkdir(parents=True)
    # The 8-bit release stands in for the float one, whose weights it holds.
    sface = shutil.copy(shared / "data/models/face_recognition_sface_2021dec_int8bq.onnx", "cache/zoo/sface.onnx")
    shutil.copy(shared / "data/models/face_detection_yunet_2023mar.onnx", "cache/zoo/yunet.onnx")
    digest = hashlib.sha256((tmp_path / sface).read_bytes()).hexdigest()
    monkeypatch.setitem(catalogue.built_in(), "sface", replace(catalogue.built_in()["sface"], sha256=digest))
    known, stranger, *_ = portraits.values()
    assert facekit("enroll", "g.db", known[0], "--name", "a").status == 0
    outcome = facekit("identify", "g.db", known[1], stranger[0], "--json")
    assert [line["faces"][0]["name"] for line in outcome.lines] == ["a", None] and "8-bit release" in outcome.err
    assert facekit("verify", *known[:2], "--json").json["far"] == 1e-4
    assert "1 in 10,000" in facekit("verify", *known[:2]).out
    # The default detector is at hand, so it checks crops too.
    facekit("verify", *known[:2], "--aligned").refused("is not an aligned crop")
