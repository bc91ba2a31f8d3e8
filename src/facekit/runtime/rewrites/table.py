"""Every rewrite, with its inverse. Each edits a model in place and returns whether it found anything to change."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx

from facekit.runtime.rewrites.gelu import ROUGH_POLYNOMIAL, gelu_to_polynomial, polynomial_to_gelu
from facekit.runtime.rewrites.layer_norm import layer_norm_to_means, means_to_layer_norm
from facekit.runtime.rewrites.pointwise import linear_to_convolution
from facekit.runtime.rewrites.prelu import join_prelu, split_prelu
from facekit.runtime.rewrites.siblings import merge_siblings, part_siblings


@dataclass(frozen=True)
class Rewrite:
    apply: Callable[[onnx.ModelProto], bool]
    undo: Callable[[onnx.ModelProto], bool] | None = None


# In the order in which they are applied.
REWRITES = {
    "prelu": Rewrite(split_prelu, join_prelu),
    "pointwise": Rewrite(linear_to_convolution),
    "siblings": Rewrite(merge_siblings, part_siblings),
    "layer_norm": Rewrite(layer_norm_to_means, means_to_layer_norm),
    "gelu": Rewrite(gelu_to_polynomial, polynomial_to_gelu),
}


# These lose less than int8 itself does, are only for running in int8, and never go into a file.
ROUGH_REWRITES = {"rough_gelu": Rewrite(functools.partial(gelu_to_polynomial, polynomial=ROUGH_POLYNOMIAL))}


def apply_rewrites(model: onnx.ModelProto, names: Collection[str]) -> tuple[str, ...]:
    """Returns those that changed something."""
    # A rough form takes the place of the exact one, once the others have run.
    table = {name: x for name, x in (REWRITES | ROUGH_REWRITES).items() if f"rough_{name}" not in names}
    return tuple(name for name, rewrite in table.items() if name in names and rewrite.apply(model))


def undo_rewrites(model: onnx.ModelProto) -> bool:
    """Bring back the ordinary layers, under their names. A graph that was never rewritten is left as it is."""
    return sum(rewrite.undo(model) for rewrite in reversed(REWRITES.values()) if rewrite.undo) > 0
