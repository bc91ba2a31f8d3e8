"""Which class runs which detector."""

from facekit.core.card import DETECTION
from facekit.core.errors import FacekitError
from facekit.inference.detectors.base import Detector
from facekit.inference.detectors.foreign import FaceFinder, Foreign
from facekit.inference.detectors.mtcnn import Mtcnn
from facekit.inference.detectors.scrfd import Scrfd
from facekit.inference.detectors.yunet import YuNet
from facekit.runtime.engine import Compute
from facekit.runtime.model_file import ModelFile, ModelSource

# A card names a family, never a class: a model file must not choose code.
FAMILIES: dict[str, type[Detector]] = {"yunet": YuNet, "scrfd": Scrfd, "mtcnn": Mtcnn}

DetectorSource = ModelSource | Detector | FaceFinder | None


def open_detector(
    source: DetectorSource, compute: Compute, min_score: float | None = None, quick: bool = False
) -> Detector:
    if isinstance(source, Detector):
        return source
    if isinstance(source, FaceFinder):
        return Foreign(source)
    model = ModelFile.open(source, DETECTION)
    family = model.card.family
    if not isinstance(family, str) or family not in FAMILIES:
        raise FacekitError(f"{model.source}: unknown detector family {family!r}")
    return FAMILIES[family](model, compute if model.card.quantised else compute.without_int8(), min_score, quick)
