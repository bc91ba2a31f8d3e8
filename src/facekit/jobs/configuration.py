"""Where the Hydra configuration lives. No torch, so that `--help` is quick."""

from pathlib import Path

import hydra
from omegaconf import DictConfig


def config_folder() -> Path:
    """Inside the package in a wheel; at the top of the checkout in an editable install."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def compose(name: str, overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
        return hydra.compose(name, overrides)
