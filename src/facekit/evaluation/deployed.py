"""The errors that `verify` and `identify` would make: at the stored threshold, with every check on a face included."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from facekit.core.calibration import Calibration, caution
from facekit.core.card import ModelCard
from facekit.core.errors import FacekitError
from facekit.core.face import Face
from facekit.evaluation.verification import Evaluation
from facekit.inference.matching import DEFAULT_FAR, Enrolled, Rule
from facekit.inference.quality import LEAST_QUALITY

_CHUNK = 256


def _share(count: float, total: float) -> float | None:
    return float(count / total) if total else None


@dataclass(frozen=True)
class Deployed:
    embeddings: np.ndarray
    qualities: np.ndarray
    threshold: float
    calibration: Calibration | None

    @cached_property
    def usable(self) -> np.ndarray:
        return self.qualities >= LEAST_QUALITY

    @cached_property
    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        """Vectors whose product is a pair's similarity less the rise of its threshold."""
        crowds = self.calibration.crowds if self.calibration else None
        rises = caution(self.embeddings, self.qualities, self.threshold, crowds)
        return np.hstack([self.embeddings, rises]), np.hstack([self.embeddings, -rises])

    def on_pairs(self, pairs: np.ndarray, same: np.ndarray) -> dict[str, Any]:
        (a, b), (left, right) = pairs.T, self._sides
        accepted = (np.einsum("ij,ij->i", left[a], right[b]) >= self.threshold) & self.usable[a] & self.usable[b]
        return {
            "refused": _share((~self.usable[np.unique(pairs)]).sum(), len(np.unique(pairs))),
            "false_accept_rate": _share(accepted[~same].sum(), (~same).sum()),
            "false_reject_rate": _share((~accepted[same]).sum(), same.sum()),
        }

    def on_people(self, photos: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Over all pairs of these photos. A refused photo counts as rejected."""
        (left, right), usable, own = self._sides, photos[self.usable[photos]], labels[photos]
        accepted = np.zeros(2, int)
        for start in range(0, len(usable), _CHUNK):
            a, b = np.nonzero(left[usable[start : start + _CHUNK]] @ right[usable[start:]].T >= self.threshold)
            a, b = usable[start + a[a < b]], usable[start + b[a < b]]
            accepted += np.bincount(labels[a] == labels[b], minlength=2)
        counts = np.bincount(own)
        genuine = int(counts @ counts - len(own)) // 2
        impostor = len(own) * (len(own) - 1) // 2 - genuine
        return {
            "refused": _share(len(photos) - len(usable), len(photos)),
            "false_accept_rate": _share(accepted[0], impostor),
            "false_reject_rate": _share(genuine - accepted[1], genuine),
            "open_set": self._open_set(photos, labels),
        }

    def _open_set(self, photos: np.ndarray, labels: np.ndarray) -> dict[str, Any] | None:
        """Every second person is enrolled from one photo. Their other photos, and everyone else's, are looked up."""
        usable = photos[self.usable[photos]]
        chosen = usable[np.unique(labels[usable], return_index=True)[1][::2]]
        if not self.calibration or not len(chosen):
            return None
        rule, probes = Rule(self.calibration, DEFAULT_FAR, len(chosen)), np.setdiff1d(photos, chosen)
        enrolled = Enrolled(list(map(str, labels[chosen])), self.embeddings[chosen], self.qualities[chosen])
        try:
            faces = [Face.unplaced(quality) for quality in self.qualities[probes].tolist()]
            matches = rule.match(faces, self.embeddings[probes], enrolled)
        except FacekitError:
            # The calibration does not reach a gallery's rate.
            return None
        given = np.where(self.usable[probes], [-1 if x.name is None else int(x.name) for x in matches], -1)
        known = np.isin(labels[probes], labels[chosen])
        return {
            "enrolled": len(chosen),
            "threshold": rule.threshold()[0],
            "named": _share((given == labels[probes])[known].sum(), known.sum()),
            "misnamed": _share(((given >= 0) & (given != labels[probes]))[known].sum(), known.sum()),
            "strangers_named": _share((given >= 0)[~known].sum(), (~known).sum()),
        }


def deployed_figures(result: Evaluation, card: ModelCard) -> dict[str, Any] | None:
    """For everyone and for each group. None for a model with no threshold."""
    if not (card.calibration or card.published_threshold) or result.qualities is None:
        return None
    deployed = Deployed(result.embeddings, result.qualities, card.require_threshold(card.name), card.calibration)
    protocol, members = result.protocol, defaultdict(list)
    labels = np.unique(result.people or [], return_inverse=True)[1]

    def figures(places: np.ndarray) -> dict[str, Any]:
        if result.people:
            return deployed.on_people(places, labels)
        return deployed.on_pairs(protocol.pairs[places], protocol.same[places])

    for place, group in enumerate(protocol.groups or ()):
        members[group].append(place)
    return {
        "threshold": deployed.threshold,
        "far": card.calibration and card.calibration.far,
        **figures(np.arange(len(labels) if result.people else len(protocol.same))),
        "groups": {group: figures(np.array(members[group])) for group in sorted(members)},
    }
