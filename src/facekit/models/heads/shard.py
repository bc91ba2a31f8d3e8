from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Shard:
    """One process's run of classes, and its exchanges with the others. Alone, it holds all and exchanges nothing."""

    classes: int
    rank: int = 0
    ranks: int = 1

    @property
    def start(self) -> int:
        return self._bound(self.rank)

    def _bound(self, rank: int) -> int:
        return self.classes * rank // self.ranks

    def own(self, whole: Tensor) -> Tensor:
        return whole if self.ranks == 1 else whole[self.start : self._bound(self.rank + 1)].clone()

    def whole(self, own: Tensor) -> Tensor:
        """Every process's rows. They meet on the CPU, since they need not fit on one GPU."""
        if self.ranks == 1:
            return own
        whole = torch.empty(self.classes, *own.shape[1:], dtype=own.dtype)
        for rank in range(self.ranks):
            rows = whole[self._bound(rank) : self._bound(rank + 1)]
            part = own.contiguous() if rank == self.rank else torch.empty_like(rows, device=own.device)
            distributed.broadcast(part, rank)
            rows.copy_(part)
        return whole

    def gather(self, batch: Tensor) -> Tensor:
        """Every process's batch, end to end. The batches must be equally long."""
        return batch if self.ranks == 1 else _Gather.apply(batch, self)

    def stack(self, values: Tensor) -> Tensor:
        """Every process's values. Each process follows the gradient through its own."""
        parts = _from_all(values.detach(), self.ranks) if self.ranks > 1 else [values]
        parts[self.rank] = values
        return torch.stack(parts)


def _from_all(values: Tensor, ranks: int) -> list[Tensor]:
    values = values.contiguous()
    parts = [torch.empty_like(values) for _ in range(ranks)]
    distributed.all_gather(parts, values)
    return parts


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, batch: Tensor, shard: Shard) -> Tensor:
        context.shard = shard
        return torch.cat(_from_all(batch, shard.ranks))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        # The loss is already a mean over all processes, and DDP will divide by their number again.
        return total.chunk(context.shard.ranks)[context.shard.rank] * context.shard.ranks, None
