import shutil
from pathlib import Path

from PIL import Image, ImageFilter

from facekit.core.tables import read_list


def test_every_kind_of_fault_is_found_and_cleaned(facekit, lfw, edgeface, tmp_path):
    people = ["Colin_Powell", "Tony_Blair", "Hugo_Chavez", "Serena_Williams", "Junichiro_Koizumi", "Laura_Bush"]
    a, b, c, d, e, f = (sorted((lfw / "crops" / name).iterdir()) for name in people)
    folders = {
        "set/A": [*a[:4], b[5]],
        "set/B": b[:4],
        "set/=C": c[:3],
        "set/<i>C again": c[3:5],
        "set/D": [*d[:3], f[0]],
        "set/E": e[:3],
        "set": [f[1]],
        "test/someone": e[3:5],
    }
    for folder, photos in folders.items():
        Path(folder).mkdir(parents=True, exist_ok=True)
        for photo in photos:
            shutil.copy(photo, folder)
    Image.open(b[0]).resize((90, 90)).resize((112, 112)).save("set/B/copy.jpg", quality=70)
    Image.open(a[5]).filter(ImageFilter.GaussianBlur(5)).save("set/A/blurred.jpg")
    Path("set/A/empty.jpg").write_bytes(b"")
    before = {file: file.read_bytes() for file in Path("set").rglob("*.jpg")}

    options = ("--aligned", "--model", edgeface, "--json")
    found = facekit("audit", "set", "--test", "test", *options).json
    assert [set(x["paths"]) for x in found["duplicates"]] == [{f"set/B/{b[0].name}", "set/B/copy.jpg"}]
    assert [x["names"] for x in found["same_person"]] == [["<i>C again", "=C"]]
    wrong = {x["path"]: x["looks_like"] for x in found["wrong_folder"]}
    assert wrong == {f"set/A/{b[5].name}": "B", f"set/D/{f[0].name}": None}
    assert {x["path"] for x in found["unusable"]} == {"set/A/blurred.jpg", "set/A/empty.jpg", f"set/{f[1].name}"}
    assert [(x["name"], x["test_name"]) for x in found["shared"]] == [("E", "someone")]
    assert sorted(read_list("audit.csv", "")[1]) == ["=C"] * 5 + ["A"] * 4 + ["B"] * 4 + ["D"] * 3
    page = Path("audit.html").read_text()
    assert page.count("<h2>") == 5 and "Under A, but looks like B" in page and "<i>" not in page
    assert before == {file: file.read_bytes() for file in Path("set").rglob("*.jpg")}

    again = facekit("audit", "audit.csv", "--test", "test/someone", "--out", "again.csv", *options).json
    assert not any(again[kind] for kind in ("duplicates", "same_person", "wrong_folder", "unusable", "shared"))
    assert Path("again.csv").read_text() == Path("audit.csv").read_text()
    flat = facekit("audit", "set", "--test", "test/someone", *options).json
    assert [x["name"] for x in flat["shared"]] == ["E"]


def test_what_is_no_set_is_refused(facekit, with_models):
    facekit("audit", "missing").refused("missing", "no such folder")
    Path("set/A").mkdir(parents=True)
    Path("set/A/empty.jpg").write_bytes(b"")
    facekit("audit", "set/A").refused("a folder for each person")
    facekit("audit", "set").refused("no usable photo", "empty.jpg")
    assert not list(Path().glob("audit.*"))
