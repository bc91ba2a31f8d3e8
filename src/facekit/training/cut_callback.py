import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from facekit.core.card import ModelCard
from facekit.core.files import PathLike
from facekit.export.device import device_for
from facekit.network import Network
from facekit.pruning.device import Device
from facekit.pruning.embedding_probe import embedding_probe
from facekit.pruning.graph.surgery import match_shapes, take_state
from facekit.pruning.probe import Probe
from facekit.pruning.pruner import Pruner
from facekit.runtime.engine import Compute
from facekit.training.host import backbone_of, model_inputs
from facekit.training.trainer import cutting_device, team_of

log = logging.getLogger(__name__)


class CutCallback(pl.Callback):
    """When a fit ends, cuts the backbone's filters, refits and recovers it. Fine-tune with a fresh Trainer.

    Replacing layers inside a fit would leave the optimiser with the old ones, and let DDP's ranks drift apart. The
    settings are checked on the first batch, so that a mistake does not cost a whole fit.

    Args:
        pruner: The method, the budget and the recovery.
        backbone: The attribute of your module that holds the network. A batch must be its input, or start with it.
        calibration_images: From how many training images channels are scored and layers refitted.
        profile: A file from `facekit bench --profile`, to meet a latency budget on another machine.
        probe: Makes a `Probe` for a task of your own. By default the backbone is taken to give embeddings.

    Example:
        pruner = Pruner(Reconstruction(), Budget(macs=0.5), recovery=Recovery(minutes=2))
        Trainer(callbacks=[CutCallback(pruner, backbone="net")]).fit(module, loader)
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

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int) -> None:
        if self._loader is None:
            self._loader = trainer.train_dataloader
            model = backbone_of(module, self.backbone)
            # With a probe of the user's own, a batch need not start with the model's input.
            if trainer.is_global_zero and not self.probe:
                example = model_inputs(module, batch)[:2]
                self.pruner.check(model, example, self._device(model, example))

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        model = backbone_of(module, self.backbone)
        # Lightning has just moved the module to the CPU.
        module.to(cutting_device(trainer))
        take_state(model, self._prune(module, model, trainer).state_dict())
        module.cpu()
        self._loader = None

    def _prune(self, module: pl.LightningModule, model: nn.Module, trainer: pl.Trainer) -> nn.Module:
        probe = self.probe(module) if self.probe else self._embedding_probe(module, model, trainer)
        pruned = self.pruner.prune(model, probe, self._device(model, probe.example), team_of(trainer))
        self.obstacles = pruned.obstacles
        for layer, operator in pruned.obstacles.items():
            log.info("%s is left whole because of %s", layer, operator)
        return pruned.model

    def _embedding_probe(self, module: pl.LightningModule, model: nn.Module, trainer: pl.Trainer) -> Probe:
        loader: Any = self._loader or trainer.train_dataloader or module.train_dataloader()

        def stream() -> Iterator[Tensor]:
            return (model_inputs(module, batch) for _ in itertools.count() for batch in loader)

        batches, images = [], 0
        for batch in loader:
            batches.append((model_inputs(module, batch), None))
            if (images := images + len(batches[-1][0])) >= self.calibration_images:
                break
        return embedding_probe(model, batches, stream)

    def _device(self, model: nn.Module, example: Tensor) -> Device:
        height, width = example.shape[2:]
        network = Network(model, "", {}, ModelCard("backbone", input_size=(height, width)))
        return device_for(network, Compute(), self.profile)


def take_saved_shapes(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Give a freshly built module the shapes that a checkpoint of it has, so that it loads after a cut.

    Example, in your LightningModule:

        def on_load_checkpoint(self, checkpoint):
            take_saved_shapes(self, checkpoint)
    """
    match_shapes(module, checkpoint["state_dict"])
