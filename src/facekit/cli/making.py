"""demo, prepare, export and import. Each imports its job when it runs, since some need torch."""

import sys
from argparse import Namespace
from pathlib import Path

from facekit.cli.shared import pipeline_of, show
from facekit.core.card import RECOGNITION
from facekit.core.errors import FacekitError
from facekit.core.files import check_model_target
from facekit.inference.model_file import ModelFile
from facekit.inference.naming import is_path


def demo(options: Namespace) -> None:
    from facekit.cli.hydra_bridge import config_errors
    from facekit.jobs import demo

    with config_errors():
        print(demo.run(Path(options.out), options.overrides))


def prepare(options: Namespace) -> None:
    from facekit.jobs import prepare

    aligned, rejects = prepare.prepare(pipeline_of(options), options.photos, options.out)
    for reason in rejects.values():
        print(f"Rejected {reason}", file=sys.stderr)
    if not aligned:
        raise FacekitError(f"{options.photos}: no photo could be aligned")
    show(
        options,
        {"aligned": aligned, "rejects": rejects},
        f"{aligned:,} crops are in {options.out}; {len(rejects):,} photos were rejected",
    )


def export(options: Namespace) -> None:
    check_model_target(options.out, options.source)
    if options.int8 != bool(options.images):
        raise FacekitError("--int8 and --images DIR go together")
    model = _exported(options.source, Path(options.out).stem, options.int8)
    if options.int8 and model.card.task != RECOGNITION:
        raise FacekitError(f"{options.source}: is a detector; only recognisers are quantised")
    if options.int8:
        from facekit.jobs import quantise

        comparison = quantise.run(
            model,
            options.images,
            options.out,
            pipeline_of(options),
            options.aligned or None,
            options.min_agreement,
        )
        show(options, comparison.to_json(), comparison)
    else:
        model.save(options.out)
        show(options, {"out": options.out}, _written(model, options.out))


def _exported(source: str, name: str, keep_name: bool) -> ModelFile:
    if source == "mtcnn":
        from facekit.export.mtcnn import export_mtcnn

        return export_mtcnn()
    if source.lower().endswith(".onnx") or not is_path(source):
        return ModelFile.open(source)
    from facekit.export.to_onnx import export
    from facekit.network import Network

    model = export(Network.load(source))
    return model if keep_name else model.with_card(name=name)


def import_file(options: Namespace) -> None:
    from facekit.inference.presets import import_model

    check_model_target(options.out, options.source)
    model = import_model(options.source, options.preset, options.licence, options.training_data)
    model.with_card(name=Path(options.out).stem).save(options.out)
    print(_written(model, options.out))


def _written(model: ModelFile, out: str) -> str:
    if model.card.task == RECOGNITION and not (model.card.calibration or model.card.published_threshold):
        return f"Wrote {out}. It has no threshold yet: run `facekit calibrate --model {out} --images DIR`"
    return f"Wrote {out}"
