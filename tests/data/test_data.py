import pytest
import torch
from torch.utils.data import DataLoader

from facekit import FacekitError
from facekit.data.dataset import CropDataset
from facekit.data.photos import Photos
from facekit.jobs.crop_sets import set_aside


def test_no_person_is_in_two_parts(att):
    photos = Photos.find(att)
    rest, tuning, final = set_aside(photos, 0.3, None)
    parts = [set(rest.people), set(tuning.people), set(final.people)]
    assert [len(part) for part in parts] == [14, 3, 3] and set.union(*parts) == set(photos.people)


def test_a_flat_folder_has_no_labels(att):
    assert Photos.find(att / "s1").people is None


def test_too_few_people_are_named():
    with pytest.raises(FacekitError, match="here: has 3 people"):
        Photos("here", list("abcdef"), list("xxyyzz")).hold_out(0.1)


def test_workers_and_epochs_differ_but_a_seed_repeats(att):
    def views():
        torch.manual_seed(0)
        loader = DataLoader(CropDataset([att / "s1/1.png"] * 16, (112, 112), augment="standard"), 8, num_workers=2)
        return [crops.numpy().tobytes() for _ in range(2) for crops, _ in loader]

    first = views()
    assert len(set(first)) == 4 and views() == first
