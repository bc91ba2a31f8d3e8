import itertools
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger

from facekit.training.trainer import is_main_process


class CsvLog(CSVLogger):
    """Writes `metrics.csv`. Lightning's own would delete the table of the run that this one resumes."""

    def __init__(self, save_dir: str) -> None:
        super().__init__(save_dir, name="", version="")

    def log_hyperparams(self, params: Any = None) -> None:
        """They are in config.yaml."""

    @property
    def experiment(self) -> Any:
        # Not before it is needed: a run that is refused must change nothing.
        table = Path(self.log_dir, "metrics.csv")
        if self._experiment is None and is_main_process() and table.exists():
            names = (table.with_name(f"metrics.{number}.csv") for number in itertools.count(1))
            table.rename(next(name for name in names if not name.exists()))
        return super().experiment
