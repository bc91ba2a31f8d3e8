"""Scanned photos, with their faces grouped by person."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from facekit.core.calibration import caution
from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike
from facekit.core.image import LazyPhoto
from facekit.evaluation.face_page import Row, Section, Tile, write_face_page
from facekit.evaluation.strangers import expected_spread
from facekit.gallery.clustering.merging import cluster_embeddings
from facekit.inference.prominence import dominant
from facekit.inference.scan import Scan

# What one page shows: faces of a person, faces of all people together, and faces in each of the other sections.
PAGE_FACES_EACH, PAGE_FACES, PAGE_OTHERS = 24, 5000, 300
# Of a person's faces on the page, this many are those that are least like the rest.
DOUBTFUL = 8
USUAL_THRESHOLD = 0.4


def cluster_faces(embeddings: np.ndarray, qualities: np.ndarray, card: ModelCard) -> np.ndarray:
    """With all that the model's card knows of strangers."""
    if not len(embeddings):
        return np.zeros(0, int)
    calibration = card.calibration
    threshold = calibration.threshold if calibration else USUAL_THRESHOLD
    cautions = caution(embeddings, qualities, threshold, calibration.crowds if calibration else None)
    return cluster_embeddings(embeddings, expected_spread(card), cautions)


class Album:
    def __init__(self, scans: Iterable[Scan], card: ModelCard) -> None:
        self.scans = list(scans)
        places = [
            (x, at) for x, scan in enumerate(self.scans) for at, face in enumerate(scan.faces) if not face.problem
        ]
        qualities = np.array([self.scans[scan].faces[at].quality or 1 for scan, at in places])
        labels = cluster_faces(self._embeddings(places), qualities, card)
        # For each scan, each face's person; None if the face cannot be judged.
        self.clusters: list[list[int | None]] = [[None] * len(scan.faces) for scan in self.scans]
        # For each person, the scan and the place in it of each face. The most photographed person is the first.
        self.people: list[list[tuple[int, int]]] = [[] for _ in range(labels.max(initial=-1) + 1)]
        for (scan, at), label in zip(places, labels.tolist(), strict=True):
            self.clusters[scan][at] = label
            self.people[label].append((scan, at))

    def name(self, cluster: int) -> str:
        return f"person-{cluster:0{len(str(len(self.people) - 1))}}"

    def summary(self) -> list[str]:
        once, unusable = sum(len(x) == 1 for x in self.people), sum(x.count(None) for x in self.clusters)
        return [
            f"Photos: {len(self.scans):,}, of which {sum(not scan.faces for scan in self.scans):,} show no face",
            f"Faces: {sum(map(len, self.clusters)):,}, of which {unusable:,} cannot be judged",
            f"People: {len(self.people):,}, of whom {once:,} are seen only once",
        ]

    def subjects(self) -> Iterator[tuple[str, str]]:
        """Each photo that has one clear subject, and that person: `train` and `enroll` would take no other face."""
        for cluster, places in enumerate(self.people):
            for scan, at in ((self.scans[index], at) for index, at in places):
                with suppress(FacekitError):
                    if len(scan.faces) == 1 or dominant(scan.faces, LazyPhoto(scan.path)) is scan.faces[at]:
                        yield scan.path, self.name(cluster)

    def write_report(self, path: PathLike) -> None:
        several = [places for places in self.people if len(places) > 1]
        shown = np.searchsorted(np.cumsum([min(len(x), PAGE_FACES_EACH) for x in several]), PAGE_FACES, "right")
        once = [self._tile(*places[0], self.name(x)) for x, places in enumerate(self.people) if len(places) == 1]
        unusable = [Tile(scan.path, face, face.problem) for scan in self.scans for face in scan.faces if face.problem]
        sections = [
            Section(
                "People",
                f"Showing {shown:,} of {len(several):,}, with up to {PAGE_FACES_EACH} faces each. The faces that are "
                "least like the rest come last, so a mistake is likeliest at the end of a row.",
                [self._row(cluster) for cluster in range(shown)],
            ),
            *(
                Section(
                    heading, f"Showing {len(tiles[:PAGE_OTHERS]):,} of {len(tiles):,}.", [Row("", tiles[:PAGE_OTHERS])]
                )
                for heading, tiles in (("Seen only once", once), ("Faces that cannot be judged", unusable))
                if tiles
            ),
        ]
        write_face_page(path, "Faces by person", self.summary(), sections)

    def _row(self, cluster: int) -> Row:
        places = self.people[cluster]
        embeddings = self._embeddings(places)
        order = np.argsort(-embeddings @ embeddings.sum(0))
        if len(order) > PAGE_FACES_EACH:
            spread = np.linspace(0, len(order) - DOUBTFUL - 1, PAGE_FACES_EACH - DOUBTFUL).astype(int)
            order = np.r_[order[spread], order[-DOUBTFUL:]]
        return Row(f"{self.name(cluster)}: {len(places):,} faces", [self._tile(*places[x]) for x in order])

    def _tile(self, scan: int, at: int, caption: str = "") -> Tile:
        return Tile(self.scans[scan].path, self.scans[scan].faces[at], caption)

    def _embeddings(self, places: list[tuple[int, int]]) -> np.ndarray:
        return np.array([self.scans[scan].embeddings[at] for scan, at in places], np.float32)
