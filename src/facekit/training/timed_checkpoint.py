import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint

# The processes must agree on the time, and asking makes a GPU wait.
STEPS_BETWEEN_LOOKS = 8


class TimedCheckpoint(Checkpoint):
    """Saves inside an epoch, at places from which a resumed run does just what the unbroken one would have done.

    `spare_batches` at the end of each epoch get no save: a mask estimates BatchNorm from them, and needs them all.
    """

    def __init__(self, path: Path, minutes: float, spare_batches: int = 1) -> None:
        self.path, self.minutes, self.spare_batches = path, minutes, spare_batches
        self._saved = time.monotonic()

    def on_save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._saved = time.monotonic()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        # A checkpoint holds no gradients, so none may be waiting for a step.
        stepped = (index + 1) % trainer.accumulate_grad_batches == 0
        early = index + 1 + self.spare_batches <= trainer.num_training_batches and not trainer.should_stop
        looks = stepped and early and trainer.global_step % STEPS_BETWEEN_LOOKS == 0
        if looks and trainer.strategy.broadcast(time.monotonic() - self._saved >= 60 * self.minutes):
            trainer.save_checkpoint(self.path)
