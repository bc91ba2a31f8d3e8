"""audit."""

from argparse import ArgumentParser, Namespace

from facekit.cli.cluster import check_list_and_page
from facekit.cli.options import add_aligned, add_detector, add_json, add_model, runs
from facekit.cli.shared import pipeline_of, show
from facekit.core.errors import FacekitError
from facekit.core.lists import write_list
from facekit.evaluation.strangers import expected_spread
from facekit.evaluation.subjects import CropSource
from facekit.jobs.audit.findings import Findings
from facekit.jobs.audit.page import write_audit_page
from facekit.jobs.audit.reading import list_photos, read_subjects


def audit_options(parser: ArgumentParser) -> None:
    runs(parser, audit, add_model, add_detector, add_aligned, add_json)
    parser.add_argument("folder", metavar="DIR", help="a folder with a folder for each person, or a list")
    parser.add_argument("--test", metavar="DIR", help="a test set, whose people should not be in this one")
    parser.add_argument("--out", default="audit.csv", metavar="FILE.csv", help="the cleaned list (%(default)s)")
    parser.add_argument("--report", default="audit.html", metavar="FILE.html", help="the page (%(default)s)")


def audit(options: Namespace) -> None:
    check_list_and_page(options, options.folder, options.test)
    photos = list_photos(options.folder)
    test_photos = list_photos(options.test, labelled=False) if options.test else None
    crops = CropSource(pipeline_of(options), options.aligned)
    subjects = read_subjects(crops, photos)
    test = read_subjects(crops, test_photos) if test_photos else None
    for source, found in ((options.folder, subjects), (options.test, test)):
        if found and not found.paths:
            raise FacekitError(f"{source}: has no usable photo ({found.unusable[0].path}: {found.unusable[0].reason})")
    findings = Findings.of(subjects, test, expected_spread(crops.pipeline.embedder.model.card))
    kept = write_list(options.out, findings.cleaned())
    write_audit_page(options.report, f"Audit of {options.folder}", findings)
    show(
        options,
        findings.to_json() | {"kept": kept, "out": options.out, "report": options.report},
        "\n".join([*findings.summary(), f"Wrote {options.report}, and {options.out} with {kept:,} photos"]),
    )
