"""Letting one process of a Trainer change a model's shapes while the others wait."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
from torch import distributed, nn

from facekit.core.errors import FacekitError
from facekit.pruning.graph.surgery import match_shapes

# The Trainer's own group gives up after 30 minutes, which a recovery may well outlast. If the first process dies, its
# connections close and the wait ends at once.
PATIENCE = timedelta(days=30)


def replace_everywhere(trainer: pl.Trainer, model: nn.Module, make: Callable[[], nn.Module]) -> None:
    """Every process calls this. The first runs `make`, and `model` takes the result's shapes and weights in all."""
    several = distributed.is_available() and distributed.is_initialized() and trainer.world_size > 1
    group: Any = distributed.new_group(backend="gloo", timeout=PATIENCE) if several else None
    outcome: list[Any] = [None]
    if trainer.is_global_zero:
        try:
            outcome[0] = {key: value.cpu() for key, value in make().state_dict().items()}
        except FacekitError as error:
            outcome[0] = error
    if several:
        distributed.broadcast_object_list(outcome, src=0, group=group)
        distributed.destroy_process_group(group)
    if isinstance(outcome[0], FacekitError):
        raise outcome[0]
    match_shapes(model.cpu(), outcome[0])
    model.load_state_dict(outcome[0])
