"""detect and embed."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facekit.cli.options import (
    add_aligned,
    add_detector,
    add_json,
    add_model,
    add_paths,
    runs,
)
from facekit.cli.shared import Scans, pipeline_of, place, scan_json, show, where
from facekit.core.errors import FacekitError
from facekit.core.files import EMBEDDINGS, atomic_path, check_output, write_bytes
from facekit.core.image import LazyPhoto, encode_image
from facekit.inference.drawing import draw_faces
from facekit.inference.video import read_frames


def detect_options(parser: ArgumentParser) -> None:
    runs(parser, detect, add_paths, add_detector, add_json)
    parser.add_argument("--draw", metavar="DIR", help="write annotated pictures here")


def detect(options: Namespace) -> int:
    scans = Scans(options, pipeline_of(options), embed=False)
    folders = [Path(path).resolve() for path in options.paths]
    if options.draw and any(Path(options.draw).resolve().is_relative_to(folder) for folder in folders):
        raise FacekitError(f"{options.draw}: is among the inputs; draw somewhere else")
    frames: Iterator[LazyPhoto] = iter(())
    root = os.path.commonpath(
        [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path) or ".") for path in options.paths]
    )
    for scan in scans:
        listing = "".join(f"\n  {where(face)} score {face.score:.2f}" for face in scan.faces)
        count = f"{len(scan.faces)} face{'s' * (len(scan.faces) != 1)}"
        show(
            options,
            scan_json(scan, [face.to_json() for face in scan.faces]),
            f"{place(scan)}: {count}{listing}",
        )
        if options.draw:
            frames = read_frames(scan.path) if scan.frame == 0 else frames
            photo, number = (LazyPhoto(scan.path), "") if scan.frame is None else (next(frames), f".{scan.frame:06d}")
            # The whole name stays, so that no picture takes the place of a photo or of another picture.
            target = Path(options.draw, f"{os.path.relpath(scan.path, root)}{number}.faces.jpg")
            picture = encode_image(draw_faces(photo.pixels()[0], scan.faces), target)
            write_bytes(target, picture, durable=False, private=True)
    return scans.status


def embed_options(parser: ArgumentParser) -> None:
    runs(parser, embed, add_paths, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("--out", required=True, metavar="FILE.npz")


def embed(options: Namespace) -> int:
    check_output(options.out, EMBEDDINGS, *options.paths)
    scans = Scans(options, pipeline_of(options))
    paths, frames, boxes, embeddings, faceless = [], [], [], [], []
    for scan in scans:
        paths += [scan.path] * len(scan.faces)
        frames += [-1 if scan.frame is None else scan.frame] * len(scan.faces)
        boxes += [face.box for face in scan.faces]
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
            boxes=np.array(boxes, np.float32),
            frames=frames,
        )
    show(
        options,
        {"out": options.out, "faces": len(paths), "without_face": faceless},
        f"Wrote {len(paths):,} embeddings to {options.out}",
    )
    return scans.status
