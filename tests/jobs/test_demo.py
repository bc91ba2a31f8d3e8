import json
import shlex


def test_the_demo_and_the_commands_that_it_suggests(facekit, tmp_path, monkeypatch):
    # A tiny backbone that needs no download.
    small = [
        "backbone.name=test_resnet",
        "backbone.pretrained=false",
        "trainer.max_epochs=2",
        "finetune.epochs=1",
        "recover.steps=2",
        "cut.multiple=4",
    ]
    outcome = facekit("demo", "--out", "my demo", *small)
    assert outcome.status == 0 and "trained on 150 photos is a demonstration" in outcome.out
    record = json.loads((tmp_path / "my demo/report.json").read_text())
    assert record["child"]["macs"] <= record["parent"]["macs"] / 2 and record["child"]["images"] >= 98
    assert "Channels kept" in (tmp_path / "my demo/report.html").read_text()
    variables, *commands = outcome.out.split("Try next:\n")[1].split("On your own")[0].splitlines()
    for setting in shlex.split(variables)[1:]:
        monkeypatch.setenv(*setting.split("="))
    assert len(commands) == 4
    verified, enrolled, identified, timed = (facekit(*shlex.split(x, comments=True)[1:]) for x in commands)
    assert verified.status in (0, 1) and (enrolled.status, identified.status, timed.status) == (0, 0, 0)
    assert "1 in 100 strangers" in verified.out and "0.999" not in identified.out + identified.err


def test_the_demo_does_not_write_among_other_files(facekit, tmp_path):
    (tmp_path / "notes.txt").touch()
    facekit("demo", "--out", ".").refused("did not write")
