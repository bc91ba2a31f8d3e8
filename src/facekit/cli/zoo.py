"""zoo list, info, pull and push."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from facekit.cli.options import (
    add_json,
    runs,
)
from facekit.cli.parser import add_command
from facekit.cli.shared import show
from facekit.core.files import MODEL, check_output
from facekit.runtime.model_file import ModelFile
from facekit.runtime.naming import is_path, read_model
from facekit.zoo import catalogue


def zoo_options(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    runs(add_command(actions, "list", "list the models, with their terms"), list_models, add_json)
    describe = runs(add_command(actions, "info", "describe a model"), info, add_json)
    download = runs(add_command(actions, "pull", "download a model, or its newest version"), pull, add_json)
    publish = runs(add_command(actions, "push", "publish a model with a page that describes it"), push, add_json)
    for action in (describe, download, publish):
        action.add_argument("model", metavar="MODEL", help="a zoo name, hf:owner/repo or a file")
    download.add_argument("--out", metavar="FILE.onnx", help="also write it here, with its card")
    publish.add_argument("target", metavar="TARGET", help="hf:owner/repo, or a folder for FACEKIT_ZOO")
    publish.add_argument("--name", help="its name in a folder's catalogue; default: the one in its card")
    publish.add_argument("--public", action="store_true", help="allow a public repository; a new one is else private")
    publish.add_argument("--replace", action="store_true", help="overwrite a model that is already there")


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
        check_output(options.out, MODEL, options.model)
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
