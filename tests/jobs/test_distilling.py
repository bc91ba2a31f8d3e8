"""Learning a teacher's class centres, and a teacher that runs only once."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from facekit import FacekitError
from facekit.core.card import ModelCard
from facekit.data.photo_set import PhotoSet
from facekit.models.heads.cosface import CosFace
from facekit.models.heads.teacher_centres import TeacherCentres
from facekit.models.window import Margins, set_margins
from facekit.network import Network
from facekit.optim.schedule import Schedule
from facekit.tasks.recognition import lessons
from facekit.tasks.recognition.feature_lessons import feature_lessons
from facekit.tasks.recognition.lessons import Lessons, NumberedCrops
from facekit.tasks.recognition.module import RecognitionModule
from facekit.tasks.recognition.probe import embed_crops

SMALL = ["backbone=compact", "backbone.width=0.25", "backbone.blocks=[0,1,0]", "backbone.input_size=[80,80]"]


def test_centres_move_by_adadistill_s_formula():
    torch.manual_seed(0)
    head, labels = TeacherCentres(CosFace(), 5, 8), [0, 3, 3, 4]
    taught = functional.normalize(torch.randn(4, 8) + 1)
    embeddings = 7 * (taught + torch.randn(4, 8) / 4) * torch.tensor([1, 1, 1, -1])[:, None]
    before = head.centres.normal_(1, 1).numpy().copy()
    moved = {}
    for ours, theirs, label in zip(embeddings.numpy(), taught.numpy(), labels, strict=True):
        centre = before[label]
        alpha = max(ours @ theirs / np.linalg.norm(ours), 0) * max(centre @ theirs / np.linalg.norm(centre), 0)
        moved.setdefault(label, []).append(alpha * centre + (1 - alpha) * theirs)
    expected = [np.mean(moved.get(label, [centre]), 0) for label, centre in enumerate(before)]
    head.follow(embeddings, taught, torch.tensor(labels))
    np.testing.assert_allclose(head.centres, expected, atol=1e-6)
    head.follow(embeddings * torch.inf, taught, torch.tensor(labels))
    np.testing.assert_allclose(head.centres, expected, atol=1e-6)


def test_with_labels_the_centres_come_to_be_the_teacher_s(facekit, att, tiny):
    facekit("train", f"data.root={att}", "head=adadistill").refused("teacher=")
    settings = ["experiment=distil", f"teacher={tiny}", "data.augment=none", "batch_size=12", "trainer.max_epochs=1"]
    assert facekit("train", f"data.root={att}", "out=run", *settings, *SMALL).status == 0
    saved, teacher = torch.load("run/checkpoints/last.ckpt"), Network.load(tiny)
    for person, centre in zip(saved["classes"], saved["state_dict"]["head.centres"], strict=True):
        own = embed_crops(teacher, sorted((att / person).iterdir()))
        assert (own @ functional.normalize(centre, dim=0).numpy()).max() > 0.9


@pytest.mark.parametrize("labelled", [True, False])
def test_photos_that_the_teacher_did_not_see_are_taught_their_person_s_centre(att, tiny, labelled):
    teacher, photos = Network.load(tiny), PhotoSet.find(att)
    taught = Lessons(teacher, teacher, photos if labelled else photos.unlabelled(), 2, 0)
    taught.prepare(None)
    own = np.flatnonzero(photos.labels == 3)
    expected = embed_crops(teacher, photos.images[own])
    if labelled:
        expected[2:] = expected[:2].sum(0) / np.linalg.norm(expected[:2].sum(0))
    found = taught.embeddings(torch.full((len(own),), 3), torch.from_numpy(own))
    # The teacher may run in bfloat16. Its embeddings of two of these photos differ by several times as much.
    np.testing.assert_allclose(found, expected, atol=5e-3)
    assert np.abs(expected[0] - expected[2]).max() > 0.02


def test_a_teacher_that_would_take_the_whole_run_is_refused(att, tiny, monkeypatch):
    monkeypatch.setattr(lessons, "CHUNK", 8)
    teacher = Network.load(tiny)
    with pytest.raises(FacekitError, match="raise minutes"):
        Lessons(teacher, teacher, PhotoSet.find(att), 2, 0).prepare(1e-6)


def test_a_slow_teacher_stops_at_a_third_of_the_run_once_it_has_seen_everyone(att, tiny, monkeypatch):
    teacher, photos = Network.load(tiny), PhotoSet.find(att)
    monkeypatch.setattr(lessons, "CHUNK", len(photos.names))
    monkeypatch.setattr(lessons, "TEACHER_SHARE", 0)
    hurried, one_each = (Lessons(teacher, teacher, photos, each, 0) for each in (8, 1))
    hurried.prepare(30)
    one_each.prepare(None)
    everything = torch.from_numpy(photos.labels).long(), torch.arange(len(photos))
    assert hurried.embeddings(*everything).equal(one_each.embeddings(*everything))


def test_the_schedule_fits_the_time_that_the_teacher_left():
    class Endless:
        max_epochs, max_steps = -1, -1

    assert Schedule(minutes=30).done(Endless, 0, seconds=600, seconds_before=600) == 0.5


def test_a_crop_says_whether_it_is_mirrored(att):
    crops = NumberedCrops(PhotoSet.find(att), (32, 32), "flip")
    plain, draws = crops[5][0], [crops[5, seed] for seed in range(12)]
    assert {mirrored for *_, mirrored in draws} == {True, False}
    assert all(np.array_equal(crop, plain[:, ::-1] if mirrored else plain) for crop, _, _, mirrored in draws)


def test_a_teacher_s_map_is_cut_to_the_part_of_the_crop_that_the_student_reads():
    def network(margins):
        layers = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1))
        set_margins(layers[0], margins)
        return Network(layers, "", {}, ModelCard("", input_size=(64, 64)))

    (lesson,) = feature_lessons(network(Margins(24, 8, 8, 12)), network(Margins(top=4)))
    places = torch.stack(torch.meshgrid(torch.arange(15.0), torch.arange(16.0), indexing="ij"))[None]
    lesson._mean, lesson._basis = 0, torch.eye(2)[:, :, None, None]
    assert lesson.targets(places).float().allclose(places[:, :, 5:13, 2:13], atol=0.01)


def test_a_quick_run_learns_resumes_to_the_same_weights_and_can_be_cut(facekit, att, tiny, monkeypatch):
    settings = ["train", "experiment=quick_distil", f"teacher={tiny}", f"data.root={att}", *SMALL]
    settings += ["teacher_photos=1", "data.holdout=0.3", "minutes=null", "trainer.max_epochs=3", "batch_size=12"]
    cut = ["pruning=magnitude", "cut.multiple=4", "cut.steps=1", "recover.steps=0", "finetune.epochs=1"]
    outcome = facekit(*settings, "out=a", *cut, "calibration_images=16")
    losses = [float(line.split("train/loss ")[1][:6]) for line in outcome.err.splitlines() if "train/loss" in line]
    assert outcome.status == 0 and outcome.err.count("for 14 photos") == 1 and losses[2] < 0.7 * losses[0]
    loss = RecognitionModule.loss
    with monkeypatch.context() as patch:
        patch.setattr(RecognitionModule, "loss", lambda x, batch: loss(x, batch) / (x.current_epoch == 0))
        assert facekit(*settings, "out=b").status == 2
    assert facekit(*settings, "out=b", "resume=auto").status == 0
    a, b = (torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"] for name in "ab")
    assert "lessons.features.1.predict.weight" in a and all(a[key].equal(b[key]) for key in a)
