import itertools
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from facekit import FacekitError, Pipeline
from facekit.core.alignment import TEMPLATE
from facekit.core.image import read_image
from facekit.evaluation.ijb import evaluate_ijb, nearest_tar, pair_scores
from facekit.evaluation.ijb_layout import LANDMARKS, MEMBERS, PAIRS, read_ijb
from facekit.evaluation.metrics import Scores

# Each of five people has a template of a photo and a video of two frames, and another of one photo.
ROWS = [(p, n, 900 - 10 * p + (n == 4), 7 + (n > 1), 1 - n / 5) for p in range(1, 6) for n in (1, 2, 3, 4)]


@pytest.fixture
def ijb(att, tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "loose_crop").mkdir()
    for person, number, *_ in ROWS:
        shutil.copy(att / f"s{person}/{number}.png", tmp_path / f"loose_crop/{person}{number}.png")
    points, templates = " ".join(map(str, TEMPLATE.ravel())), dict.fromkeys(row[2] for row in ROWS)
    for end, lines in {
        MEMBERS: [f"{p}{n}.png {template} {medium}" for p, n, template, medium, _ in ROWS],
        LANDMARKS: [f"{p}{n}.png {points} {score}" for p, n, *_, score in ROWS],
        PAIRS: [f"{a} {b} {int(a // 10 == b // 10)}" for a, b in itertools.combinations(templates, 2)],
    }.items():
        (tmp_path / f"meta/ijbb{end}").write_text("\n".join(lines) + "\n")
    return tmp_path


def test_a_video_counts_as_one_photo(ijb, edgeface):
    pipeline = Pipeline(edgeface)
    crops = np.stack([read_image(ijb / f"loose_crop/1{number}.png") for number in (1, 2, 3)])
    photo, first, second = sum(pipeline.embedder.engine.run(x)[0] for x in (crops, crops[:, :, ::-1].copy()))
    expected = 0.8 * photo + (0.6 * first + 0.4 * second) / 2
    result = evaluate_ijb(pipeline, read_ijb(ijb))
    assert result.embeddings[-2] @ expected / np.linalg.norm(expected) > 0.9999
    assert (len(result.scores.genuine), len(result.scores.impostor)) == (5, 40)


def test_the_command_scores_and_reports(ijb, facekit, edgeface):
    outcome = facekit("evaluate", "--ijb", ijb, "--model", edgeface, "--report", "r.html", "--json")
    assert outcome.json == {
        "model": "edgeface_xxs",
        "tar_at_far": {"0.1": 1},
        "templates": 10,
        "pairs": 45,
        "images": 20,
    }
    assert "ROC curves" in (page := (ijb / "r.html").read_text()) and "TAR at FAR 1e-1" in page and "mirror" in page
    facekit("evaluate", "--ijb", ijb / "meta", "--model", edgeface).refused("meta/ijbc_template_pair_label.txt")
    facekit("evaluate", "--ijb", ijb, "--aligned", "--model", edgeface).refused("leave out")


def test_pairs_in_any_order_and_the_nearest_point_of_the_curve():
    random = np.random.default_rng(0)
    rows, pairs = random.normal(size=(700, 8)).astype(np.float32), random.integers(300, 700, size=(5000, 2))
    assert pair_scores(rows, pairs) == pytest.approx((rows[pairs[:, 0]] * rows[pairs[:, 1]]).sum(1), abs=1e-5)
    same = random.random(15_600) < 0.02
    scores = random.normal(size=len(same)) + 2.5 * same
    fars, tars, _ = (x[::-1] for x in roc_curve(same, scores))
    for far in np.geomspace(2e-4, 0.1, 40):
        assert nearest_tar(Scores.of_pairs(scores, same), far) == tars[np.abs(fars - far).argmin()]


def test_files_that_a_spreadsheet_saved(ijb):
    clean = read_ijb(ijb)
    for file in (ijb / "meta").iterdir():
        file.write_bytes(
            ("\ufeffa,b,c\n\n" + file.read_text().replace(" ", ",") + ",,\n").replace("\n", "\r\n").encode()
        )
    assert all(np.array_equal(value, vars(clean)[name]) for name, value in vars(read_ijb(ijb)).items())


@pytest.mark.parametrize(
    ("end", "old", "new", "cause"),
    [
        (PAIRS, "890 880 0", "890 880", "line 2: expected"),
        (PAIRS, "890 880 0", "890 5 0", "template 5, which has no photos"),
        (PAIRS, " 1\n", " 0\n", "both the same and different"),
        (MEMBERS, "12.png 890 8", "12.png 890 x", "line 2: expected"),
        (LANDMARKS, "12.png", "99.png", "the same photos"),
    ],
)
def test_a_bad_line_is_named(ijb, end, old, new, cause):
    file = ijb / f"meta/ijbb{end}"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(FacekitError, match=f"{end}.*{cause}"):
        read_ijb(ijb)
