"""How often `facekit import --images` finds a recogniser's convention, says that it cannot tell, or is wrong.

python scripts/convention_search.py CROPS MODEL.onnx [MODEL.onnx ...]

Each imported model is wrapped to want each usual convention in each colour order. Every wrapping is searched with
random sets of faces from a pool that has one crop from each of some person folders in CROPS.
"""

import argparse
import collections
import hashlib
from pathlib import Path

import numpy as np
import openvino

from facekit.core.image import read_crop
from facekit.inference.convention_search import ConventionSearch, Embed
from facekit.runtime.conventions import USUAL, Convention
from facekit.runtime.model_file import ModelFile


class Wrapper:
    """A model that can be made to want any convention. It remembers each picture's embedding."""

    def __init__(self, model: ModelFile) -> None:
        self.own, self.known = Convention.of(model.card), dict[bytes, np.ndarray]()
        graph = openvino.Core().read_model(model.content)
        graph.reshape([1, 3, *model.card.crop_size])
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        self.compiled = openvino.Core().compile_model(graph, "CPU", settings)

    def wanting(self, wanted: Convention) -> Embed:
        def one(image: np.ndarray) -> np.ndarray:
            key = hashlib.sha256((image[:, ::37, ::37].astype(np.float16) + 0).tobytes()).digest()
            if key not in self.known:
                pixels = image.transpose(1, 2, 0) * np.array(wanted.std) + wanted.mean
                rgb = pixels[..., ::-1] if wanted.colour == "BGR" else pixels
                self.known[key] = self.compiled(self.own.apply(rgb[None]))[0]
            return self.known[key]

        self.known.clear()
        return lambda images: np.concatenate([one(image) for image in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pool", type=int, default=24)
    parser.add_argument("--counts", type=int, nargs="+", default=[3, 6, 12])
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    random, folders = np.random.default_rng(0), sorted(x for x in options.crops.iterdir() if x.is_dir())
    files = [min(folders[index].iterdir()) for index in random.choice(len(folders), options.pool, replace=False)]
    for name in options.models:
        model = ModelFile.open(name)
        pool, wrapper = np.stack([read_crop(file, model.card.crop_size) for file in files]), Wrapper(model)
        outcomes = {count: collections.Counter[str]() for count in options.counts}
        for wanted in (*USUAL, *(usual.reversed() for usual in USUAL)):
            embed = wrapper.wanting(wanted)
            for count in options.counts * options.draws:
                search = ConventionSearch(embed, random.permutation(pool)[:count])
                found = search.find()
                outcomes[count]["cannot tell" if found.doubt else "right" if found.best == wanted else "WRONG"] += 1
                outcomes[count]["right one REFUSED"] += bool(search.clearly_better_than(wanted))
        for count, counter in outcomes.items():
            print(f"{model.card.name}, {count} faces: {dict(sorted(counter.items()))}", flush=True)


if __name__ == "__main__":
    main()
