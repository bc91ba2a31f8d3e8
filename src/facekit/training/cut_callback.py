import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.export.device import device_for
from facekit.network import Network
from facekit.pruning.embedding_probe import embedding_probe
from facekit.pruning.graph.surgery import match_shapes
from facekit.pruning.probe import Probe
from facekit.pruning.pruner import Pruner
from facekit.runtime.engine import Compute
from facekit.training.host import backbone_of, model_inputs
from facekit.training.module import TaskModule

log = logging.getLogger(__name__)


class CutCallback(pl.Callback):
    """When a fit ends, cuts the backbone's filters, refits and recovers it. Fine-tune with a fresh Trainer.

    Replacing layers inside a fit would leave the optimiser with the old ones, and let DDP's ranks drift apart.
    `probe` makes a `Probe` for a task of the user's own; by default the backbone is taken to give embeddings.
    """

    def __init__(
        self,
        pruner: Pruner,
        backbone: str = "backbone",
        calibration_images: int = 512,
        profile: PathLike | None = None,
        probe: Callable[[pl.LightningModule], Probe] | None = None,
    ) -> None:
        self.pruner, self.backbone, self.calibration_images = pruner, backbone, calibration_images
        self.profile, self.probe = profile, probe
        self.obstacles: dict[str, str] = {}
        self._loader: Any = None

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._loader = trainer.train_dataloader

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        model = backbone_of(module, self.backbone)
        outcome: dict[str, Tensor] | FacekitError | None = None
        # Lightning has just moved the module to the CPU.
        module.to(trainer.strategy.root_device)
        if isinstance(module, TaskModule):
            module.before_cut()
        if trainer.is_global_zero:
            try:
                outcome = {key: value.cpu() for key, value in self._prune(module, model, trainer).state_dict().items()}
            except FacekitError as error:
                outcome = error
        module.cpu()
        outcome = trainer.strategy.broadcast(outcome)
        if not isinstance(outcome, dict):
            raise outcome or FacekitError("the cut gave no result")
        match_shapes(model, outcome)
        model.load_state_dict(outcome)

    def _prune(self, module: pl.LightningModule, model: nn.Module, trainer: pl.Trainer) -> nn.Module:
        loader: Any = self._loader or trainer.train_dataloader or module.train_dataloader()

        def stream() -> Iterator[Tensor]:
            return (model_inputs(module, batch) for _ in itertools.count() for batch in loader)

        ours = module if isinstance(module, TaskModule) else None
        batches, images = [], 0
        for batch in loader:
            batches.append((model_inputs(module, batch), batch[1] if ours else None))
            if (images := images + len(batches[-1][0])) >= self.calibration_images:
                break
        height, width = batches[0][0].shape[2:]
        network = ours.network if ours else Network(model, "", {}, ModelCard("backbone", input_size=(height, width)))
        if self.probe:
            probe = self.probe(module)
        else:
            probe = ours.probe(batches, stream) if ours else embedding_probe(model, batches, stream)
        pruned = self.pruner.prune(model, probe, device_for(network, Compute(), self.profile))
        self.obstacles = pruned.obstacles
        for layer, operator in pruned.obstacles.items():
            log.info("%s is left whole because of %s", layer, operator)
        return pruned.model
