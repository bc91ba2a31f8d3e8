from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from facekit.data.dataset import CropDataset
from facekit.data.photo_set import PhotoSet
from facekit.models.heads.cosface import CosFace
from facekit.models.heads.margin_head import MarginHead
from facekit.network import Network
from facekit.tasks.recognition.centres import start_centres

# Those of fine-tuning. At the published scale, a few mislabelled photos would give all of the gradient.
SCALE, MARGIN = 24.0, 0.3


class StandInHead(nn.Module):
    """The recognition loss of a model whose own head is gone, with class centres where it puts each of `people`."""

    def __init__(self, network: Network, photos: PhotoSet, people: np.ndarray) -> None:
        super().__init__()
        self._network, self._photos, self._people = network, photos, people

    @classmethod
    def if_labelled(cls, network: Network, photos: PhotoSet, chosen: np.ndarray) -> Self | None:
        """For the people in the chosen photos, if there are several to tell apart."""
        people = np.unique([] if photos.labels is None else photos.labels[chosen])
        return cls(network, photos, people) if len(people) > 1 else None

    @cached_property
    def _head(self) -> MarginHead:
        # On first use, since most pruning methods never ask for the loss.
        assert self._photos.labels is not None
        photos, network = self._photos.only(np.isin(self._photos.labels, self._people)), self._network
        head = MarginHead(CosFace(MARGIN), len(self._people), network.embedding_size, SCALE).requires_grad_(False)
        head.centres.zero_()
        start_centres(head, network, CropDataset(photos.images, network.card.crop_size, photos.labels))
        return head

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        people = torch.as_tensor(self._people).to(labels)
        # The next photo stands in for an unreadable one, and may be of someone without a centre.
        known = torch.isin(labels, people)
        return self._head.to(embeddings.device)(embeddings[known], torch.searchsorted(people, labels[known]))
