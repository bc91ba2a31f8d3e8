"""detect and embed."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

import numpy as np

from facekit.cli.options import add_aligned, add_detector, add_json, add_model, add_paths, runs
from facekit.cli.shared import Scans, pipeline_of, show, where
from facekit.cli.watching import Watch, add_sources
from facekit.core.files import EMBEDDINGS, atomic_path, check_output
from facekit.inference.drawing import Mark, score_marks
from facekit.inference.scan import Scan


def detect_options(parser: ArgumentParser) -> None:
    runs(parser, detect, add_sources, add_detector, add_json)


def detect(options: Namespace) -> int:
    def report(scans: Iterable[Scan]) -> Iterator[tuple[Scan, list[Mark]]]:
        for scan in scans:
            listing = "".join(f"\n  {where(face)} score {face.score:.2f}" for face in scan.faces)
            count = f"{len(scan.faces)} face{'s' * (len(scan.faces) != 1)}"
            show(options, scan.to_json([face.to_json() for face in scan.faces]), f"{scan.place}: {count}{listing}")
            yield scan, score_marks(scan.faces)

    return Watch(options, frames_as_pictures=True).run(pipeline_of(options), False, report)


def embed_options(parser: ArgumentParser) -> None:
    runs(parser, embed, add_paths, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("--out", required=True, metavar="FILE.npz")


def embed(options: Namespace) -> int:
    check_output(options.out, EMBEDDINGS, *options.paths)
    scans = Scans(options, pipeline_of(options))
    paths, frames, times, faces, embeddings, faceless = [], [], [], [], [], []
    for scan in scans:
        paths += [scan.path] * len(scan.faces)
        frames += [-1 if scan.frame is None else scan.frame] * len(scan.faces)
        times += [scan.time] * len(scan.faces)
        faces += scan.faces
        embeddings.append(scan.embeddings)
        if not scan.faces and scan.frame is None:
            faceless.append(scan.path)
            print(f"{scan.path}: no face found", file=sys.stderr)
    if not paths:
        if not scans.status and not faceless:
            scans.fail(f"{options.paths[0]}: no face found")
        return 2
    with atomic_path(options.out, private=True) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            paths=paths,
            embeddings=np.concatenate(embeddings),
            boxes=np.array([face.box for face in faces], np.float32),
            frames=frames,
            # None becomes NaN.
            times=np.array(times, np.float64),
            qualities=np.array([face.quality for face in faces], np.float32),
            problems=[face.problem or "" for face in faces],
        )
    show(
        options,
        {"out": options.out, "faces": len(paths), "without_face": faceless},
        f"Wrote {len(paths):,} embeddings to {options.out}",
    )
    return scans.status
