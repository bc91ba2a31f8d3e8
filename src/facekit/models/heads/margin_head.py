"""Class centres and the softmax loss, with Partial FC: centres shared out over processes, and sampled."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.core.errors import FacekitError, check_at_least, check_share
from facekit.models.heads.shard import Shard

# From each sample's cosine to its own centre, and its embedding's length, to the cosine that the softmax sees.
Margin = Callable[[Tensor, Tensor], Tensor]


class MarginHead(nn.Module):
    """The margin is apart from the centres, so that a new one is one formula."""

    def __init__(
        self,
        margin: Margin,
        classes: int,
        embedding_size: int,
        scale: float = 64.0,
        sub_centres: int = 1,
        sample_rate: float = 1.0,
    ) -> None:
        super().__init__()
        check_at_least("head.scale", scale, 1.0)
        check_at_least("head.sub_centres", sub_centres, 1)
        check_share("head.sample_rate", sample_rate)
        self.margin, self.scale, self.sub_centres, self.sample_rate = margin, scale, sub_centres, sample_rate
        # A row holds all of a class's sub-centres, so that rows can be shared out and sampled.
        self.centres = nn.Parameter(torch.empty(classes, sub_centres * embedding_size).normal_(std=0.01))
        self.shard = Shard(classes)

    def share_out(self, rank: int, ranks: int) -> None:
        """Keep only this process's classes. From now on every process must call `forward` together."""
        if self.shard.classes < ranks:
            raise FacekitError(f"{self.shard.classes} people are too few to share out over {ranks} processes")
        if ranks != self.shard.ranks:
            whole = self.shard.whole(self.centres.detach())
            self.shard = Shard(self.shard.classes, rank, ranks)
            self.centres = nn.Parameter(self.shard.own(whole).to(self.centres.device), self.centres.requires_grad)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over the batches of all processes."""
        # bfloat16 cannot tell small angles apart.
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = self.shard.gather(embeddings.flatten(1).float())
            labels = self.shard.gather(labels) - self.shard.start
            here = (labels >= 0) & (labels < len(self.centres))
            centres, columns = self._sample(labels.clamp(0, len(self.centres) - 1), here)
            logits = self._logits(embeddings, centres, columns[:, None], here[:, None])
            targets = logits.gather(1, columns[:, None])[:, 0] * here
            sums, targets = self.shard.stack(torch.stack([logits.logsumexp(1), targets])).unbind(1)
            return (sums.logsumexp(0) - targets.sum(0)).mean()

    def _sample(self, labels: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
        """Every class of the batch and others up to the rate, and where each label is among them."""
        if self.sample_rate == 1 or not self.training:
            return self.centres, labels
        present = labels[here].unique()
        priority = torch.rand(len(self.centres), device=labels.device).index_fill_(0, present, 2)
        count = max(int(self.sample_rate * len(self.centres)), len(present), 1)
        rows = priority.topk(count, sorted=False).indices.sort().values
        # With a sparse gradient, the optimiser touches these rows alone.
        centres = functional.embedding(rows, self.centres, sparse=True)
        return centres, torch.searchsorted(rows, labels).clamp_(max=count - 1)

    def _logits(self, embeddings: Tensor, centres: Tensor, columns: Tensor, here: Tensor) -> Tensor:
        directions = functional.normalize(centres.view(-1, embeddings.shape[1]))
        cosines = functional.normalize(embeddings, eps=1e-3) @ directions.T
        if self.sub_centres > 1:
            cosines = cosines.view(len(cosines), -1, self.sub_centres).amax(2)
        own = cosines.gather(1, columns)
        lowered = self.margin(own, embeddings.detach().norm(dim=1, keepdim=True))
        return (self.scale * cosines).scatter_(1, columns, self.scale * torch.where(here, lowered, own))
