"""zoo list, info, pull and push."""

import json
from argparse import Namespace
from dataclasses import asdict

from facekit.cli.shared import show
from facekit.core.files import check_model_target
from facekit.inference.model_file import ModelFile
from facekit.inference.naming import is_path, read_model
from facekit.zoo import catalogue


def list_models(options: Namespace) -> None:
    entries = list(catalogue.entries(refresh=True).values())
    rows = [["Name", "Task", "Commercial use", "Licence", "Training data"]]
    for entry in entries:
        name = f"{entry.name} (default)" if entry.name in catalogue.DEFAULTS.values() else entry.name
        allowed = {True: "yes", False: "NO", None: "see licence"}[entry.commercial]
        rows.append([name, entry.task, allowed, entry.licence, entry.training_data])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    show(options, [entry.to_json() for entry in entries], text)


def info(options: Namespace) -> None:
    """A zoo name is described from the catalogue, with no download."""
    listed = not is_path(options.model) and not options.model.startswith("hf:")
    facts = catalogue.find(options.model).to_json() if listed else asdict(ModelFile.open(options.model).card)
    lines = [f"{key}: {x if isinstance(x, str) else json.dumps(x)}" for key, x in facts.items() if x is not None]
    show(options, facts, "\n".join(lines))


def pull(options: Namespace) -> None:
    if options.out:
        check_model_target(options.out, options.model)
    model = ModelFile(read_model(options.model, refresh=True), options.model)
    terms = f"Licence: {model.card.licence}. Training data: {model.card.training_data}."
    if options.out:
        model.save(options.out)
    done = f"Wrote {options.out}" if options.out else f"{options.model} is ready, and needs no connection from now"
    show(options, asdict(model.card), f"{done}. {terms}")


def push(options: Namespace) -> None:
    from facekit.zoo import publish

    model = ModelFile.open(options.model)
    name = options.name or model.card.name
    pushed = publish.push(model.content, model.card, options.target, name, options.public, options.replace)
    how = "" if pushed == options.target else f", with FACEKIT_ZOO={options.target}"
    show(options, {"model": pushed}, f"Pushed. Use it as {pushed}{how}")
