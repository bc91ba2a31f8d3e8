import shutil

import numpy as np
import pytest

from facekit import FacekitError
from facekit.data import crop_sets
from facekit.data.augmentation import PRESETS
from facekit.data.dataset import CropDataset
from facekit.data.image_table import ImageTable
from facekit.data.loaders import Draws, Loading
from facekit.data.photo_set import PhotoSet


def test_no_person_is_in_two_parts(att, tmp_path):
    photos = PhotoSet.find(att)
    rest, tuning, final = crop_sets.Cropper((112, 112), tmp_path, None).set_aside(photos, 0.3, None)
    parts = [set(rest.people), set(tuning.people), set(final.people)]
    assert [len(part) for part in parts] == [14, 3, 3] and set.union(*parts) == set(photos.people)
    assert [path.split("/")[-2] for path in rest.images] == rest.people


def test_a_flat_folder_has_no_labels(att):
    assert PhotoSet.find(att / "s1").people is None


def test_too_few_people_are_named():
    with pytest.raises(FacekitError, match="here: has 3 people"):
        PhotoSet.of("here", list("abcdef"), list("xxyyzz")).hold_out(0.1)


def test_any_path_survives_packing():
    paths = ["a", "Zoë/写真.jpg", "not utf-8 \udcff"]
    assert list(ImageTable.of_paths(paths)) == paths and list(ImageTable.of_paths(paths)[np.array([2, 0])]) == [
        paths[2],
        "a",
    ]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_and_epochs_differ_but_a_seed_repeats(att):
    def views(workers, seed=0):
        crops = CropDataset([att / "s1/1.png"] * 16, (112, 112), augment="standard")
        loader = Loading(8, workers, seed).training(crops, 0, 0, 1)
        return [crops.numpy().tobytes() for _ in range(2) for crops, _ in loader]

    assert len(set(views(2))) == 4 and views(2) == views(0) != views(0, seed=1)


def test_processes_share_an_epoch_without_overlap():
    shares = [[index for index, _ in Draws(range(11), 0, rank, 3)] for rank in range(3)]
    assert [len(share) for share in shares] == [3, 3, 3] and len({x for share in shares for x in share}) == 9


@pytest.mark.parametrize("preset", ["low_resolution", "blur", "occlusion", "robust"])
def test_degrading_presets_do_more_than_mirror(att, preset):
    plain = CropDataset([att / "s1/1.png"], (112, 112))[0][0]
    views = [CropDataset([att / "s1/1.png"], (112, 112), augment=preset)[0, seed][0] for seed in range(30)]
    changed = [not (np.array_equal(view, plain) or np.array_equal(view, plain[:, ::-1])) for view in views]
    assert preset in PRESETS and sum(changed) >= 8 and {view.shape for view in views} == {plain.shape}


def test_a_large_set_is_not_read_twice_and_its_bad_photo_is_skipped(att, tmp_path, monkeypatch):
    monkeypatch.setattr(crop_sets, "ALWAYS_CHECKED", 50)
    monkeypatch.setattr(crop_sets, "SAMPLE", 10)
    shutil.copytree(att, tmp_path / "faces")
    (tmp_path / "faces/s1/6.png").write_text("x")
    photos = crop_sets.Cropper((112, 112), tmp_path, None).usable(PhotoSet.find(tmp_path / "faces"))
    crops = CropDataset(photos.images, (112, 112), photos.labels)
    assert len(crops) == 120 and crops[5][1] == crops[6][1] == 1 and np.array_equal(crops[5][0], crops[6][0])
