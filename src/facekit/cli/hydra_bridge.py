"""Runs `train` and `prune` under Hydra."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from facekit.cli.sweep_table import differences, model_figures, sweep_table, training_figures
from facekit.core.errors import FacekitError, first_line
from facekit.core.files import REPORT, check_output
from facekit.jobs.configuration import config_folder, quoted, store_earlier_run, with_literal_paths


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
    # Hydra takes flags only before its overrides.
    folders = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    folders.add_argument("--config-dir", "-cd")
    folders.add_argument("--multirun", "-m", action="store_true")
    if command == "train":
        folders.add_argument("--repeat")
    found, arguments = folders.parse_known_args(arguments)
    arguments = [with_literal_paths(argument, found.multirun) for argument in arguments]
    flags = ["--config-dir", found.config_dir] if found.config_dir else []
    repeat = ["--repeat", found.repeat] if getattr(found, "repeat", None) else []
    jobs: list[tuple[list[str], dict[str, str]]] = []
    pruned: list[list[dict[str, Any]]] = []
    page: Path | None = None

    def task(config: DictConfig) -> None:
        nonlocal page
        if missing := sorted(OmegaConf.missing_keys(config)):
            raise FacekitError(f"{command} needs {' and '.join(f'{key}=...' for key in missing)}")
        job = HydraConfig.get()
        # Lightning starts other processes by running this again: one job of a sweep, in this one's folder.
        sys.argv = [program, command, *flags, *repeat, *job.overrides.task]
        if command == "train":
            from facekit.jobs import train

            out = Path(str(config.out), str(job.job.num) if found.multirun else "")
            sys.argv.append(f"out={quoted(str(out))}")
            comparison = train.run(config, out)
            if not comparison and train.is_main_process():
                metrics = json.loads((out / "metrics.json").read_bytes())
                jobs.append((list(job.overrides.task), training_figures(metrics["training"])))
                if as_json:
                    print(json.dumps(metrics))
        else:
            from facekit.jobs import prune

            if found.multirun:
                page = page or Path(config.out).with_suffix(".sweep.html")
                check_output(page, REPORT)
                config.out = str(Path(config.out).with_stem(f"{Path(config.out).stem}-{job.job.num}"))
            comparison = prune.run(config)
        if comparison:
            jobs.append((list(job.overrides.task), model_figures(comparison.facts[1])))
            print(json.dumps(comparison.to_json()) if as_json else comparison)
            if page:
                # After every job, so that one which fails does not take the others' page with it.
                pruned.append(comparison.facts)
                _write_page(page, [overrides for overrides, _ in jobs], pruned)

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
    sys.argv = [program, *flags, *["--multirun"] * found.multirun, *arguments]
    try:
        with config_errors():
            name = store_earlier_run(found.repeat) if repeat else command
            hydra.main(str(config_folder()), name, version_base="1.3")(guarded)()
            if failures:
                raise failures[0]
    finally:
        sys.argv = original
    if len(jobs) > 1 and not as_json:
        print(f"\n{sweep_table(jobs)}" + f"\n\nReport: {page}" * bool(page))
    return 0


def _write_page(page: Path, overrides: list[list[str]], facts: list[list[dict[str, Any]]]) -> None:
    from facekit.evaluation.sweep import Job, write_sweep

    write_sweep(page, [Job(own, *x) for own, x in zip(differences(overrides), facts, strict=True)])
