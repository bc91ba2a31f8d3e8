"""cluster."""

import json
from argparse import ArgumentParser, Namespace

from facekit.cli.options import add_aligned, add_detector, add_json, add_model, runs
from facekit.cli.shared import Scans, pipeline_of
from facekit.core.errors import FacekitError
from facekit.core.files import REPORT, check_output, is_same_file
from facekit.core.folders import VIDEO_SUFFIXES, find_files, has_suffix
from facekit.core.lists import check_list_target, write_list
from facekit.gallery.clustering.album import Album

PEOPLE_SHOWN = 10


def cluster_options(parser: ArgumentParser) -> None:
    runs(parser, cluster, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="photos or folders")
    parser.add_argument("--out", metavar="FILE.csv", help="a list of photos and people, for `train` and `enroll`")
    parser.add_argument("--report", metavar="FILE.html", help="a page of faces by person")


def check_list_and_page(options: Namespace, *inputs: str | None) -> None:
    if options.out and options.report and is_same_file(options.out, options.report):
        raise FacekitError(f"{options.out}: is both --out and --report")
    if options.out:
        check_list_target(options.out, *inputs)
    if options.report:
        check_output(options.report, REPORT, *inputs)


def cluster(options: Namespace) -> int:
    check_list_and_page(options, *options.paths)
    # The videos in a folder are passed over.
    options.paths = list(dict.fromkeys(find_files(options.paths)))
    if video := next((path for path in options.paths if has_suffix(path, VIDEO_SUFFIXES)), None):
        raise FacekitError(f"{video}: is a video; `cluster` takes photos")
    pipeline = pipeline_of(options)
    scans = Scans(options, pipeline)
    album = Album(scans, pipeline.embedder.model.card)
    if not album.scans:
        return scans.status
    lines = album.summary()
    lines += [
        f"  {album.name(x)}: {len(faces):,} faces" for x, faces in enumerate(album.people[:PEOPLE_SHOWN]) if faces[1:]
    ]
    if options.out:
        listed = write_list(options.out, album.subjects())
        lines.append(f"Wrote {options.out}, with the {listed:,} photos that have one clear subject")
    if options.report:
        album.write_report(options.report)
        lines.append(f"Wrote {options.report}")
    if options.json:
        for scan, clusters in zip(album.scans, album.clusters, strict=True):
            faces = [{"box": face.to_json()["box"], "cluster": x} for face, x in zip(scan.faces, clusters, strict=True)]
            print(json.dumps({"path": scan.path, "faces": faces}))
    else:
        print("\n".join(lines))
    return scans.status
