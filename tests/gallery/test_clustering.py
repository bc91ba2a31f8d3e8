import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score

from facekit.core import neighbours
from facekit.core.card import ModelCard
from facekit.evaluation.strangers import Strangers, measure_strangers
from facekit.gallery.clustering import merging
from facekit.gallery.clustering.album import cluster_faces
from facekit.gallery.clustering.merging import cluster_embeddings


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def faces(counts, alike=0.6, dimension=128, shared=0.0):
    """Faces of one person have a similarity of about `alike`, and those of two people about `shared`."""
    random = np.random.default_rng(0)
    people = random.permutation(np.repeat(np.arange(len(counts)), counts))
    common, own, noise = (unit(random.standard_normal((x, dimension))) for x in (1, len(counts), len(people)))
    return unit(shared**0.5 * common + (alike - shared) ** 0.5 * own[people] + (1 - alike) ** 0.5 * noise), people


@pytest.mark.parametrize(
    "counts",
    [[1], [2], [1, 1], [300], [200, 200], [150, 40, 9, 2, 1], [1] * 40, [5] * 100, [400] + [1] * 200 + [3] * 50],
    ids=lambda counts: f"{sum(counts)} of {len(counts)}",
)
def test_albums_of_every_shape_need_no_threshold(counts):
    embeddings, people = faces(counts)
    labels = cluster_embeddings(embeddings)
    assert adjusted_rand_score(people, labels) > 0.99
    assert (np.diff(np.bincount(labels)) <= 0).all()


@pytest.mark.parametrize(
    "model", [{"dimension": 1024, "alike": 0.25}, {"dimension": 32, "alike": 0.85}, {"shared": 0.25, "alike": 0.75}]
)
def test_it_adapts_to_a_recogniser_that_it_knows_nothing_of(model):
    embeddings, people = faces([5] * 100, **model)
    assert adjusted_rand_score(people, cluster_embeddings(embeddings)) > 0.97


def test_a_known_threshold_settles_an_album_of_few_people():
    embeddings, people = faces([20, 20], shared=0.5, alike=0.9)
    assert adjusted_rand_score(people, cluster_embeddings(embeddings, expected=0.22)) == 1


def test_copies_of_a_photo_do_not_split_its_person():
    embeddings, people = faces([4] * 20)
    assert adjusted_rand_score(people.repeat(30), cluster_embeddings(embeddings.repeat(30, 0))) == 1


def test_it_is_average_linkage(monkeypatch):
    embeddings, _ = faces([4] * 50, alike=0.35)
    monkeypatch.setattr(merging, "measure_strangers", lambda *_: Strangers(np.zeros(200, np.float32), 0.1))
    monkeypatch.setattr(merging._Groups, "_bar", lambda _: 0.28)
    expected = fcluster(linkage(embeddings, "average", "cosine"), 1 - 0.28, "distance")
    assert 50 < expected.max() < 150 and adjusted_rand_score(expected, cluster_embeddings(embeddings)) == 1


def test_strangers_are_measured_without_labels():
    embeddings, people = faces([5] * 200, shared=0.1)
    scores = (embeddings @ embeddings.T)[people[:, None] != people]
    strangers = measure_strangers(embeddings, 0.11)
    assert strangers.levels.mean() == pytest.approx(scores.mean(), abs=0.01)
    assert strangers.spread == pytest.approx(scores.std(), rel=0.1)


def test_the_search_is_exact_among_few_rows():
    rows, _ = faces([3] * 400)
    scores = rows @ rows.T - 9 * np.eye(len(rows))
    wanted = {(a, b) for a, row in enumerate(scores) for b in np.argsort(-row)[:4] if row[b] > 0.25}
    assert set(zip(*neighbours.nearest_pairs(rows, 4, 0.25), strict=True)) == wanted


@pytest.mark.parametrize("copies", [0, 3000])
def test_among_many_rows_the_work_for_each_is_bounded(monkeypatch, copies):
    for name, value in (("CELL", 32), ("PROBES", 12), ("_LARGEST_CELL", 128)):
        monkeypatch.setattr(neighbours, name, value)
    embeddings, people = faces([5] * 600)
    rows = np.r_[0:3000, [0] * copies].astype(int)
    compared = sum(len(members) * len(visitors) for members, visitors in neighbours._visits(embeddings[rows]))
    assert compared / len(rows) < 2 * 32 * 12
    assert adjusted_rand_score(people[rows], cluster_embeddings(embeddings[rows])) > 0.99


def test_poor_faces_need_more_to_be_one_person():
    embeddings, people = faces([3, 3], shared=0.5, alike=0.9)
    good, poor = (cluster_faces(embeddings, np.full(6, quality), ModelCard("any")) for quality in (1, 0.55))
    assert good.max() == 0 and adjusted_rand_score(people, poor) == 1
