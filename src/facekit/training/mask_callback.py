from collections import deque
from typing import Any

import pytorch_lightning as pl
from torch import nn

from facekit.pruning.masks.base import Masking
from facekit.pruning.repair.statistics import reestimate_batch_norm
from facekit.training.host import backbone_of, model_inputs

STATISTICS_BATCHES = 16


class MaskCallback(pl.Callback):
    """Masks the backbone's weights after every epoch. Training within an epoch is dense, so weights can grow back.

    Lightning validates and saves before `on_train_epoch_end`, so the mask goes on after the last batch.

    Args:
        masking: The rule, and the layers that it applies to.
        backbone: The attribute of your module that holds the network. A batch must be its input, or start with it.
        statistics_batches: From how many of the epoch's last batches BatchNorm's statistics are estimated again.

    Example:
        Trainer(callbacks=[MaskCallback(Masking(DynamicMask()), backbone="net")])
    """

    def __init__(
        self, masking: Masking, backbone: str = "backbone", statistics_batches: int = STATISTICS_BATCHES
    ) -> None:
        self.masking, self.backbone = masking, backbone
        # The latest batches serve to re-estimate BatchNorm, so the loader is not read a second time.
        self._recent: deque[Any] = deque(maxlen=statistics_batches)
        # Layers that the module trains in evaluation mode keep their statistics.
        self._frozen: set[nn.Module] = set()
        self._masked = True
        self._sparsity = 0.0

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # A resumed run would not have them.
        self._recent.clear()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self._recent.append(batch)
        self._masked = False
        self._frozen = {layer for layer in module.modules() if not layer.training}
        if (
            trainer.is_last_batch
            or index + 1 == trainer.num_training_batches
            or trainer.global_step == trainer.max_steps
            or trainer.should_stop
        ):
            self._mask(trainer, module)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # A timer or an early stop that runs after this callback ends the epoch where it stands.
        if trainer.should_stop:
            self._mask(trainer, module)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._mask(trainer, module)
        module.log("mask/sparsity", self._sparsity, sync_dist=True)

    def _mask(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._masked:
            return
        model = backbone_of(module, self.backbone)
        example = model_inputs(module, self._recent[0])[:2]
        self._sparsity = self.masking.apply(model, self.masking.targets(model, example))
        with trainer.precision_plugin.forward_context():
            reestimate_batch_norm(model, (model_inputs(module, batch) for batch in self._recent), self._frozen)
        self._masked = True
