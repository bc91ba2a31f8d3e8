"""bench."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from facekit.cli.options import (
    add_compute,
    add_json,
    add_model,
    runs,
)
from facekit.cli.shared import pipeline_of, show
from facekit.core.files import PROFILE, check_output
from facekit.evaluation.table import Table
from facekit.runtime.model_file import ModelFile
from facekit.runtime.tuning import choose


def bench_options(parser: ArgumentParser) -> None:
    runs(parser, bench, add_model, add_compute, add_json)
    parser.add_argument("--profile", metavar="FILE", help="write each layer's time, for `prune profile=FILE`")


def bench(options: Namespace) -> None:
    from facekit.evaluation.latency import measure_costs
    from facekit.evaluation.profile import measure_profile

    model, compute = ModelFile.open(options.model), pipeline_of(options).compute
    if options.profile:
        check_output(options.profile, PROFILE, model.source)
    # This is also how a user corrects a stored choice.
    choice = choose(model, compute.threads, compute.runtime, compute.precision, again=True)
    facts = {"model": model.card.name, **asdict(measure_costs([model], compute, seconds=2)[0])}
    text = f"{Table.of([facts])}\n\nBatch 1, on {facts['cpu']}."
    if choice.rewrites:
        text += f" Rewrites: {', '.join(choice.rewrites)}."
    if options.profile:
        profile = measure_profile(model, compute)
        profile.save(options.profile)
        slowest = sorted(profile.layers, key=profile.layers.__getitem__, reverse=True)[:5]
        text += f" The slowest layers in {options.profile}:" + "".join(
            f"\n  {profile.layers[x]:.3f} ms  {x}" for x in slowest
        )
    show(options, facts | {"rewrites": choice.rewrites}, text)
