"""What each cheaper operator saves, by the stopwatch."""

from torch import Tensor, nn

from facekit.pruning.device import Stopwatch
from facekit.pruning.graph.layers import Layer
from facekit.pruning.graph.swaps import Swap, possible_swaps, swapped

# As shares of the parent's time: what a kind of operator must save to be told from noise, and one node to be tried.
LEAST_FOR_A_KIND, LEAST_FOR_A_NODE = 0.03, 0.005


def swap_savings(model: nn.Module, layers: list[Layer], example: Tensor, measure: Stopwatch) -> dict[Swap, float]:
    """The share of the time saved for each value that a node reads. One node is too little to time, so each kind is."""
    swaps, values = possible_swaps(model, layers), {layer.name: layer.activations for layer in layers}
    kinds = [[swap for swap in swaps if swap.op == op] for op in dict.fromkeys(swap.op for swap in swaps)]
    if not kinds:
        return {}
    before, *after = measure([model, *(swapped(model, kind, [example]) for kind in kinds)])
    savings: dict[Swap, float] = {}
    for kind, share in zip(kinds, after, strict=True):
        rate = (before - share) / sum(values[swap.after] for swap in kind)
        if before - share >= LEAST_FOR_A_KIND:
            savings |= {swap: rate for swap in kind if rate * values[swap.after] >= LEAST_FOR_A_NODE}
    return savings
