from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# From the cosines to each sample's own centre, to those that the softmax sees.
Margin = Callable[[Tensor], Tensor]


class MarginHead(nn.Module):
    """Class centres and the softmax loss. The margin is apart, so that a new one is one formula."""

    def __init__(self, margin: Margin, classes: int, embedding_size: int, scale: float = 64.0) -> None:
        super().__init__()
        self.margin, self.scale = margin, scale
        self.centres = nn.Parameter(0.01 * torch.randn(classes, embedding_size))

    def logits(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        # bfloat16 cannot tell small angles apart.
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = functional.normalize(embeddings.float(), eps=1e-3) @ functional.normalize(self.centres).T
            own = labels[:, None]
            return self.scale * cosines.scatter(1, own, self.margin(cosines.gather(1, own)))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(embeddings, labels), labels)
