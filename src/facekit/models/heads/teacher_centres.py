import torch
from torch import Tensor
from torch.nn import functional

from facekit.models.heads.margin_head import Margin, MarginHead


class TeacherCentres(MarginHead):
    """AdaDistill (Boutros and others, 2024): the class centres are not learnt, but follow a teacher's embeddings."""

    def __init__(
        self, margin: Margin, classes: int, embedding_size: int, scale: float = 64.0, sample_rate: float = 1.0
    ) -> None:
        super().__init__(margin, classes, embedding_size, scale, sample_rate=sample_rate)
        self.centres.requires_grad_(False)

    @torch.no_grad()
    def follow(self, embeddings: Tensor, taught: Tensor, labels: Tensor) -> None:
        """Move each centre towards the teacher's unit vector, the further the harder that photo still is."""
        embeddings, taught, rows = map(self.shard.gather, (embeddings.flatten(1).float(), taught, labels))
        rows = rows - self.shard.start
        here = (rows >= 0) & (rows < len(self.centres))
        embeddings, taught, rows = embeddings[here], taught[here], rows[here]
        centres = self.centres[rows]
        typical = functional.cosine_similarity(centres, taught).clamp(0, 1)
        kept = (functional.cosine_similarity(embeddings, taught) * typical).clamp(0, 1)
        moved = taught.lerp(centres, kept[:, None])
        # One overflow in float16 must not stay in a centre for good.
        moved = moved.where(moved.isfinite(), centres)
        # Several photos of a person in one batch count alike.
        self.centres.scatter_reduce_(0, rows[:, None].expand_as(moved), moved, "mean", include_self=False)
