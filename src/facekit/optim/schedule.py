from dataclasses import dataclass

import pytorch_lightning as pl

from facekit.core.errors import check_at_least, check_share


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises, then falls linearly to zero at whichever limit comes first: epochs, steps or time.

    It follows the share that is done, not a count of steps, so it holds on any number of processes.
    """

    warm_up: float = 0.1
    minutes: float | None = None

    def __post_init__(self) -> None:
        check_share("warm_up", self.warm_up)
        if self.minutes is not None:
            check_at_least("minutes", self.minutes, 0.001)

    def done(self, trainer: pl.Trainer, batch: int, seconds: float, seconds_before: float = 0.0) -> float:
        """In the middle of this batch. `seconds_before` went on other work before the first step."""
        shares = [0.0]
        if trainer.max_epochs and trainer.max_epochs > 0:
            shares.append((trainer.current_epoch + (batch + 0.5) / trainer.num_training_batches) / trainer.max_epochs)
        if trainer.max_steps > 0:
            shares.append((trainer.global_step + 0.5) / trainer.max_steps)
        if self.minutes:
            shares.append(seconds / max(60 * self.minutes - seconds_before, 1e-6))
        return max(shares)

    def factor(self, done: float) -> float:
        return min(done / self.warm_up if self.warm_up else 1, 1) * max(1 - done, 0)
