"""Runs `train` and `prune` under Hydra."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from facekit.core.errors import FacekitError, first_line
from facekit.jobs.configuration import config_folder


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        wanted = (error.missing_cfg_file or "").replace("/", "=")
        raise FacekitError(
            f"unknown {wanted}; choose from {', '.join(error.options or ['the files in conf/'])}"
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        unknown = re.match(r"Could not override '(.*)'", str(error))
        raise FacekitError(
            f"unknown setting {unknown[1]}; --help lists them" if unknown else first_line(error)
        ) from error


def run(command: str, arguments: list[str]) -> int:
    as_json = "--json" in arguments
    arguments = [argument for argument in arguments if argument != "--json"]
    program, original = sys.argv[0], sys.argv

    def task(config: DictConfig) -> None:
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise FacekitError(f"{command} needs {' and '.join(f'{key}=...' for key in missing)}")
        job = HydraConfig.get()
        # Lightning starts other processes by running this again: one job of a sweep, in this one's folder.
        sys.argv = [program, command, *job.overrides.task]
        if command == "train":
            from facekit.jobs import train

            sys.argv.append(f"out='{job.runtime.output_dir}'")
            comparison = train.run(config, Path(os.path.relpath(job.runtime.output_dir)))
        else:
            from facekit.jobs import prune

            if job.mode == RunMode.MULTIRUN:
                config.out = str(Path(config.out).with_stem(f"{Path(config.out).stem}-{job.job.num}"))
            comparison = prune.run(config)
        if not comparison and as_json and train.is_main_process():
            print(json.dumps(json.loads(Path(job.runtime.output_dir, "metrics.json").read_bytes())))
        if comparison:
            print(json.dumps(comparison.to_json()) if as_json else comparison)

    failures: list[Exception] = []

    def guarded(config: DictConfig) -> None:
        # Hydra would print a line of its own before ours.
        try:
            if not failures:
                task(config)
        except Exception as error:
            failures.append(error)

    # Otherwise Hydra prints a traceback of its own and exits with 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    sys.argv = [program, *arguments]
    try:
        with config_errors():
            hydra.main(str(config_folder()), command, version_base="1.3")(guarded)()
            if failures:
                raise failures[0]
    finally:
        sys.argv = original
    return 0
