"""Where the Hydra configuration lives. No torch, so that `--help` is quick."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from facekit.core.errors import FacekitError, first_line

# The settings that hold a path or a name. Hydra's grammar would refuse `josé`, and read `2024_01` as a number.
_TEXT = re.compile(
    r"(\+{0,2}(?:model|teacher|out|resume|profile|licence|data\.(?:root|list|detector|name)|eval\.\w+)=)(.+)", re.DOTALL
)
_LIST_OF_TEXTS = re.compile(r"(\+{0,2}also_score=)\[([^'\"]+)\]", re.DOTALL)
# A sweep that is more than values between commas.
_HYDRA_SWEEP = re.compile(r"['\"]|(?:choice|range|glob|sort|shuffle)\(|.*(?:\$\{|\\,)")


def config_folder() -> Path:
    """Inside the package in a wheel; at the top of the checkout in an editable install."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def compose(name: str, overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
        return hydra.compose(name, [with_literal_paths(override) for override in overrides])


def store_earlier_run(folder: str) -> str:
    """Offer Hydra the settings in a run's folder as a whole configuration. Returns its name."""
    file = Path(folder, "config.yaml")
    try:
        stored = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, UnicodeError) as error:
        raise FacekitError(f"{file}: {first_line(error)}") from error
    if not isinstance(stored, dict) or "trainer" not in stored:
        raise FacekitError(f"{file}: is not from `facekit train`")
    # Settings that came after that run get their defaults, and so does the place where the new run goes.
    usual: Any = OmegaConf.to_container(compose("train", []))
    settings = usual | {key: value for key, value in stored.items() if key not in ("out", "resume")}
    defaults = ["_self_", {"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    own: Any = OmegaConf.merge(*(OmegaConf.load(config_folder() / name) for name in ("common.yaml", "train.yaml")))
    ConfigStore.instance().store(
        "earlier_run", {"defaults": defaults, "hydra": OmegaConf.to_container(own.hydra), **settings}
    )
    return "earlier_run"


def with_literal_paths(override: str, sweeping: bool = False) -> str:
    """The override, quoted so that Hydra takes a path for the path that it is. In a sweep, commas part paths."""
    if match := _LIST_OF_TEXTS.fullmatch(override):
        return f"{match[1]}[{','.join(_literal(text.strip()) for text in match[2].split(','))}]"
    if not (match := _TEXT.fullmatch(override)):
        return override
    if not sweeping or os.path.exists(match[2]):
        return match[1] + _literal(match[2])
    return override if _HYDRA_SWEEP.match(match[2]) else match[1] + ",".join(map(_literal, match[2].split(",")))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _literal(text: str) -> str:
    if not os.path.exists(text):
        # What Hydra reads as null, or as text after quotes and escapes, still means that.
        with contextlib.suppress(HydraException):
            value = OverridesParser.create().parse_override(f"key={text}").value()
            if value is None:
                return text
            text = value if isinstance(value, str) else text
    # A shell leaves `~` alone after `key=`.
    return quoted(os.path.expanduser(text))
