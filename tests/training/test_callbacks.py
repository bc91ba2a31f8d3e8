"""The pruning callbacks in a user's own module and Trainer."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from facekit import FacekitError
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.feature_svd import FeatureSvd
from facekit.pruning.masks.base import Masking
from facekit.pruning.masks.dynamic_mask import DynamicMask
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair.recovery import Recovery
from facekit.training.cut_callback import CutCallback, take_saved_shapes
from facekit.training.mask_callback import MaskCallback


class Theirs(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 4, 4),
            nn.Flatten(),
        )
        self.trained, self.validated = [], []

    def zeros(self):
        return float((self.net[2].weight == 0).float().mean())

    def training_step(self, batch, _):
        self.trained.append(self.zeros())
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, *_):
        self.validated.append(self.zeros())

    def on_load_checkpoint(self, checkpoint):
        take_saved_shapes(self, checkpoint)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@pytest.fixture
def data():
    torch.manual_seed(0)
    return TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(4, (32,)))


def fit(module, data, callbacks, **settings):
    trainer = pl.Trainer(
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        accelerator="cpu",
        **settings,
    )
    trainer.fit(module, DataLoader(data, 8), DataLoader(data, 32))
    return trainer


def test_epochs_train_dense_and_validate_masked(data):
    module = Theirs()
    fit(module, data, [MaskCallback(Masking(DynamicMask(r_set=0.4)), backbone="net")], max_epochs=3)
    assert [zeros >= 0.4 for zeros in module.trained] == [False] * 4 + [True, False, False, False] * 2
    assert len(module.validated) == 3 and min(module.validated) >= 0.4
    assert module.net[3].running_mean.allclose(module.net[:3](data.tensors[0]).mean((0, 2, 3)), atol=1e-5)
    assert module.net[3].momentum == 0.1


@pytest.mark.parametrize(
    "ending",
    [
        {"max_steps": 6},
        {"max_epochs": 1, "limit_train_batches": 2},
        {"max_time": {"microseconds": 50_000}, "max_epochs": -1},
    ],
)
def test_an_epoch_that_ends_early_is_masked_too(data, ending):
    module = Theirs()
    fit(module, data, [MaskCallback(Masking(DynamicMask(r_set=0.4)), backbone="net")], **ending)
    assert min([*module.validated, module.zeros()]) >= 0.4


@pytest.mark.parametrize("budget", [Budget(), Budget(macs=0.5)])
def test_a_cut_follows_the_fit_and_the_module_trains_on(data, budget):
    module = Theirs()
    pruner = Pruner(FeatureSvd(0.5), budget, recovery=Recovery(steps=3), multiple=4)
    fit(module, data, [MaskCallback(Masking(DynamicMask(r_set=0.4)), "net"), CutCallback(pruner, "net")], max_epochs=1)
    weight = module.net[2].weight.detach().clone()
    assert weight.numel() < 0.6 * 32 * 16 * 9
    fit(module, data, [], max_epochs=1)
    assert not module.net[2].weight.equal(weight)


def test_a_frozen_batch_norm_keeps_its_statistics_under_a_mask(data):
    module = Theirs()
    module.net[3].eval().running_mean.fill_(0.25)
    fit(module, data, [MaskCallback(Masking(DynamicMask(r_set=0.4)), backbone="net")], max_epochs=2)
    assert module.zeros() >= 0.4 and module.net[3].running_mean.eq(0.25).all()


def test_an_unreachable_budget_is_refused_before_the_first_step(data):
    module = Theirs()
    with pytest.raises(FacekitError, match="out of reach"):
        fit(module, data, [CutCallback(Pruner(FeatureSvd(), Budget(macs=0.01)), "net")], max_epochs=1)
    assert not module.trained


def test_a_cut_module_loads_from_its_checkpoint(data, tmp_path):
    module, pruner = Theirs(), Pruner(FeatureSvd(), Budget(macs=0.5), recovery=Recovery(0), multiple=4)
    fit(module, data, [CutCallback(pruner, "net")], max_epochs=1).save_checkpoint(tmp_path / "cut.ckpt")
    loaded, images = Theirs.load_from_checkpoint(tmp_path / "cut.ckpt"), data.tensors[0]
    assert loaded.net[2].weight.numel() < 32 * 16 * 9 and loaded.eval().net(images).equal(module.eval().net(images))
