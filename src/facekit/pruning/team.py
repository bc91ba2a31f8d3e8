"""The processes that prune one model: the first cuts it, and all recover it together."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from facekit.core.errors import FacekitError

Result = TypeVar("Result")

# A Trainer's own group gives up after 30 minutes, which a cut may outlast. If the first process dies, its
# connections close and the wait ends at once.
PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Team:
    """With more than one process, they are those of torch's default group, and all must make the same calls."""

    rank: int = 0
    size: int = 1

    def from_first(self, make: Callable[[], Result]) -> Result:
        """Only the first process runs `make`. All get its result, which holds no GPU tensors, or its refusal."""
        if self.size == 1:
            return make()
        group: Any = distributed.new_group(backend="gloo", timeout=PATIENCE)
        outcome: list[Any] = [None]
        try:
            outcome[0] = None if self.rank else make()
        except FacekitError as error:
            outcome[0] = error
        distributed.broadcast_object_list(outcome, src=0, group=group)
        distributed.destroy_process_group(group)
        if isinstance(outcome[0], FacekitError):
            raise outcome[0]
        return outcome[0]

    def average(self, tensors: list[Tensor]) -> None:
        """In place."""
        if self.size > 1:
            together = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            distributed.all_reduce(together)
            for tensor, mean in zip(tensors, together.split([x.numel() for x in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))


ALONE = Team()
