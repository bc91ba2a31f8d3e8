import numpy as np
import pytest
from sklearn.metrics import roc_curve
from sklearn.model_selection import KFold
from sklearn.neighbors import NearestNeighbors

from facekit.evaluation.metrics import Scores, fold_accuracies, rank_one


@pytest.fixture(params=[2, 7], ids=["ties", "no ties"])
def scored(request):
    random = np.random.default_rng(0)
    same = random.random(20_003) < 0.3
    return random.normal(0.35 * same, 0.12).round(request.param).astype(np.float32), same


def test_ten_fold_accuracy_agrees_with_scikit_learn(scored):
    scores, same = scored
    expected = []
    for train, test in KFold(10).split(scores):
        fars, tars, thresholds = roc_curve(same[train], scores[train], drop_intermediate=False)
        right = np.rint(tars * same[train].sum() + (1 - fars) * (~same[train]).sum())
        best = np.flatnonzero(right == right.max())[-1]
        expected.append(np.mean((scores[test] >= thresholds[best : best + 2].astype(float).mean()) == same[test]))
    assert fold_accuracies(scores, same, 10)[0] == pytest.approx(expected)


def test_tar_and_eer_agree_with_scikit_learn(scored):
    fars, tars, _ = roc_curve(scored[1], scored[0], drop_intermediate=False)
    scores = Scores.of_pairs(*scored)
    assert scores.tar_at_fars() == pytest.approx({f"{far:g}": tars[fars <= far].max() for far in (0.1, 0.01, 0.001)})
    assert scores.equal_error_rate() == pytest.approx(np.maximum(fars, 1 - tars).min())


def test_all_pairs_and_rank_one_agree_with_plain_code():
    random = np.random.default_rng(0)
    labels = random.integers(300, size=700)
    rows = (random.normal(size=(300, 8))[labels] + 0.5 * random.normal(size=(700, 8))).astype(np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    a, b = np.triu_indices(700, 1)
    expected, found = (
        Scores.of_pairs((rows @ rows.T)[a, b], labels[a] == labels[b]),
        Scores.of_all_pairs(rows, list(map(str, labels))),
    )
    np.testing.assert_allclose(found.genuine, expected.genuine, atol=1e-6)
    np.testing.assert_allclose(found.impostor, expected.impostor, atol=1e-6)
    nearest = NearestNeighbors(n_neighbors=1).fit(rows).kneighbors(return_distance=False)[:, 0]
    assert rank_one(rows, list(map(str, labels))) == pytest.approx(
        (labels[nearest] == labels)[np.bincount(labels)[labels] > 1].mean()
    )
