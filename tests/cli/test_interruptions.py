"""Every command that writes, with a full disk, Ctrl-C, kill and kill -9: nothing is lost, and the next run works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from facekit import Gallery
from facekit.core.files import CHECKPOINT, COMPARISON, EMBEDDINGS, MODEL, PROFILE, REPORT, check_output
from facekit.runtime.model_file import ModelFile

# Each trouble gets a process of its own, forked from one that has paid for the imports.
# A signal strikes once, at the worst moment: when a result is written but not yet in place.
TROUBLED = """
import os, resource, signal, sqlite3, sys
from facekit.cli.main import main
troubles, arguments = sys.argv[1].split(), sys.argv[2:]
if arguments[0] in ("train", "prune", "demo"):
    import facekit.jobs.demo, facekit.jobs.prune
if arguments[0] == "demo":
    mtcnn = facekit.jobs.demo.ModelFile.open("exported.onnx")
    facekit.jobs.demo.export_mtcnn = lambda: mtcnn
for trouble in troubles:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=sys.stderr, flush=True)
        continue
    armed = [trouble != "full"]
    def strike():
        if armed.pop() if armed else False:
            signal.raise_signal(getattr(signal, trouble))
    def watch(event, values):
        if event == "os.rename" and os.path.basename(values[1]) == os.environ["TARGET"]:
            strike()
    sys.addaudithook(watch)
    class Connection(sqlite3.Connection):
        def __exit__(self, *error):
            try:
                if self.total_changes:
                    strike()
            except BaseException:
                self.rollback()
                raise
            return super().__exit__(*error)
    connect = sqlite3.connect
    sqlite3.connect = lambda *given, **named: connect(*given, **named, factory=Connection)
    if trouble == "full":
        # Under this limit Python would leave cut-off .pyc files, which break every later import of those modules.
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["ROOM"]),) * 2)
    status = main(arguments)
    sys.stderr.flush()
    os._exit(status)
"""
TINY = "backbone.width=0.25 backbone.blocks=[1,1,1,1] backbone.input_size=[32,32] trainer.max_epochs=1 data.holdout=0.3"
QUICK = "pruning=magnitude cut.refit=false recover.steps=0 calibration_images=8 data.holdout=0.3"
# Each kind of output, and how an earlier one starts.
EARLIER = {
    ".onnx": (MODEL, b"\x08\x0a\x12"),
    ".npz": (EMBEDDINGS, b"PK\x03\x04" + bytes(26) + b"paths.npy"),
    ".html": (REPORT, b"<!doctype html><meta content=\"default-src 'none'; img-src data:"),
    ".json": (PROFILE, b'{"device": "", "layers": {}}'),
}
# The command, and the file that it must not spoil.
WRITERS = {
    "prepare": ("prepare photos crops", "crops/ann/1.jpg"),
    "detect": ("detect photos --draw drawn", "drawn/ann/1.jpg.faces.jpg"),
    "embed": ("embed photos --out old.npz", "old.npz"),
    "import": ("import model.onnx --preset arcface --out old.onnx", "old.onnx"),
    "export": ("export model.onnx --out old.onnx", "old.onnx"),
    "calibrate": ("calibrate --model model.onnx --images att --aligned", "model.onnx"),
    "evaluate": ("evaluate --images att --aligned --report old.html", "old.html"),
    "bench": ("bench --profile old.json", "old.json"),
    "enroll": ("enroll people.db photos --replace", "people.db"),
    "remove": ("gallery remove people.db ann", "people.db"),
    "migrate": ("gallery migrate people.db", "people.db"),
    "pull": ("zoo pull model.onnx --out old.onnx", "old.onnx"),
    "push": ("zoo push model.onnx team", "team/catalogue.json"),
    "train": (f"train data.root=att out=run resume=auto {TINY}", "run/checkpoints/last.ckpt"),
    "prune": (f"prune model=model.onnx data.root=att out=old.onnx {QUICK}", "old.onnx"),
    "demo": ("demo --out demo", "demo/mtcnn.onnx"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_is_lost_and_the_next_run_works(
    name, facekit, with_models, recogniser, portraits, att, tmp_path, request, monkeypatch
):
    command, target = WRITERS[name][0].split(), Path(WRITERS[name][1])
    shutil.copy(request.getfixturevalue("tiny") if name == "prune" else recogniser, "model.onnx")
    if name == "demo":
        # Exporting is not what is interrupted, and takes seconds each time.
        shutil.copy(request.getfixturevalue("mtcnn"), "exported.onnx")
        monkeypatch.setattr("facekit.jobs.demo.export_mtcnn", lambda: ModelFile.open("exported.onnx"))
        monkeypatch.setattr("facekit.jobs.demo.PHOTOS_EACH", 1)
    Path("att").symlink_to(att)
    Path("photos/ann").mkdir(parents=True)
    for number, photo in enumerate(next(iter(portraits.values())), 1):
        shutil.copy(photo, f"photos/ann/{number}.jpg")
    facekit("enroll", "people.db", "photos")
    if target.stem == "old":
        target.write_bytes(EARLIER[target.suffix][1])
    before = target.read_bytes() if target.exists() else None
    (scratch := tmp_path / "tmp").mkdir()

    troubles = {"full": "2", "SIGINT": "130", "SIGTERM": "130", "SIGKILL": "-9"}
    # Each of these takes seconds to get to its file.
    if name in ("prune", "bench", "demo", "calibrate", "evaluate"):
        del troubles["SIGTERM"]
    if name in ("train", "prune"):
        troubles = {trouble.replace("SIGINT", "SIGHUP"): status for trouble, status in troubles.items()}
    variables = {"TARGET": target.name, "ROOM": "20000" if name == "train" else "1000", "TMPDIR": str(scratch)}
    script = [sys.executable, "-c", TROUBLED, " ".join(troubles), *command]
    said = subprocess.run(script, env=os.environ | variables, capture_output=True, text=True, timeout=300).stderr
    assert [line for line in said.splitlines() if line.lstrip("-").isdigit()] == list(troubles.values()), said
    assert said.count("facekit: ") == 1 and "unexpected" not in said and "Traceback" not in said, said

    if target.suffix == ".db":
        with Gallery(target) as gallery:
            assert gallery.people() == {"ann": 3}
    else:
        assert (target.read_bytes() if target.exists() else None) == before
    # Only kill -9 may leave a temporary file, which is hidden.
    assert len(list(tmp_path.glob(f"{target.parent}/.{'?' * 32}{target.suffix}"))) <= 1
    assert len(list(scratch.glob("tmp*"))) <= 1
    if name == "demo":
        # A whole demo is another test's; this one only has to get past its own leftovers.
        assert "unknown setting nonesuch" in facekit(*command, "nonesuch=1").err
    else:
        assert facekit(*command).status == 0
    assert target.exists() and (target.suffix != ".onnx" or ModelFile.open(target).card.name)

    # What it really writes may be replaced by the run after it.
    if target.stem == "old":
        check_output(target, EARLIER[target.suffix][0])
    if name == "prune":
        check_output("old.report.json", COMPARISON)
        check_output(target := Path("old.report.html"), REPORT)
    if name == "train":
        check_output(target, CHECKPOINT)
    if target.suffix in (".jpg", ".npz", ".html", ".db", ".ckpt"):
        assert target.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hang_up_leaves_no_crops_and_nohup_still_works(nohup, with_models, recogniser, portraits, tmp_path):
    for name, photos in portraits.items():
        shutil.copytree(photos[0].parent, tmp_path / "photos" / name)
    (scratch := tmp_path / "tmp").mkdir()
    command = "prepare photos crops" if nohup else f"export {recogniser} --int8 --images photos --out small.onnx"
    variables = {"TARGET": photos[0].name if nohup else "3.jpg", "TMPDIR": str(scratch)}
    script = [*["nohup"] * nohup, sys.executable, "-c", TROUBLED, "SIGHUP", *command.split()]
    done = subprocess.run(script, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.stderr.split()[-1] == ("0" if nohup else "130") and not list(scratch.rglob("*.jpg")), done.stderr
