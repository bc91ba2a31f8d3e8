"""How a recogniser wants its pixels. A file does not say, and the wrong guess still gives plausible embeddings."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from facekit.core.card import ModelCard
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import WEIGHTED, drop_unused, image_input, set_nodes

Numbers = float | tuple[float, ...]


@dataclass(frozen=True)
class Convention:
    """The model takes (pixel - mean) / std, of pixels from 0 to 255. Three numbers are in the order of `colour`."""

    colour: str
    mean: Numbers
    std: Numbers

    @classmethod
    def of(cls, card: ModelCard) -> "Convention":
        return cls(card.colour, card.mean, card.std)

    def reversed(self) -> "Convention":
        """The same scaling of each colour, in the other order."""
        mean, std = (x[::-1] if isinstance(x, tuple) else x for x in (self.mean, self.std))
        return replace(self, colour=self.colour[::-1], mean=mean, std=std)

    def in_order(self, colour: str) -> "Convention":
        return self if colour == self.colour else self.reversed()

    def apply(self, rgb: np.ndarray) -> np.ndarray:
        """From RGB of shape [batch, height, width, 3] to the model's input."""
        pixels = rgb[..., ::-1] if self.colour == "BGR" else rgb
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2), np.float32)

    def __str__(self) -> str:
        mean, std = (" ".join(f"{x:g}" for x in np.atleast_1d(numbers)) for numbers in (self.mean, self.std))
        return f"--colour {self.colour} --mean {mean} --std {std}"


SIGNED = Convention("RGB", 127.5, 127.5)
UNIT = Convention("RGB", 0, 255)
RAW = Convention("RGB", 0, 1)
IMAGENET = Convention("RGB", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
CAFFE = Convention("RGB", (123.68, 116.779, 103.939), 1)
USUAL = (SIGNED, UNIT, RAW, IMAGENET, CAFFE)


def implied_by_graph(model: onnx.ModelProto, size: tuple[int, int]) -> Convention | None:
    """The range of pixels that a graph's own scaling is made for, if it has any. Colour order cannot be told.

    However that scaling is spelled, plain pictures of three brightnesses show it at the input of the first layer.
    """
    first = next((index for index, node in enumerate(model.graph.node) if node.op_type in WEIGHTED), None)
    if first is None or model.graph.node[first].input[0] == image_input(model).name:
        return None
    front = onnx.ModelProto()
    front.CopyFrom(model)
    set_nodes(front.graph, front.graph.node[:first])
    front.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(model.graph.node[first].input[0]))
    drop_unused(front.graph)
    run = runner(front)
    at_0, at_1, at_255 = (float(np.median(run(np.full((1, 3, *size), x, np.float32))[0])) for x in (0, 1, 255))
    gain = (at_255 - at_0) / 255
    if not (gain > 0 and abs(at_1 - at_0 - gain) < 0.3 * gain):
        return None
    # The input that the layer sees as 0 is a middle grey, or else black.
    centre = -at_0 / gain
    if centre > 20 or gain < 0.05:
        return RAW
    return UNIT if 0.35 < centre < 0.65 or (centre == 0 and gain > 200) else None
