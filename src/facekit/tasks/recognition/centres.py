import numpy as np
import torch
from torch.nn import functional

from facekit.data.dataset import CropDataset
from facekit.models.heads.margin_head import MarginHead
from facekit.network import Network
from facekit.tasks.recognition.probe import embed_crops

PHOTOS_EACH = 4


def first_photos(labels: np.ndarray, count: int) -> np.ndarray:
    """The indices of up to `count` photos of each person: everyone's first, then everyone's second, and so on."""
    order = np.argsort(labels, kind="stable")
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(place, kind="stable")][: np.count_nonzero(place < count)]


@torch.no_grad()
def start_centres(head: MarginHead, network: Network, data: CropDataset) -> None:
    """Put each class centre at its person's mean embedding. Random centres would pull a trained model apart."""
    assert data.labels is not None
    order = first_photos(data.labels, PHOTOS_EACH)
    rows = data.labels[order].astype(np.int64) - head.shard.start
    chosen = (rows >= 0) & (rows < len(head.centres))
    embeddings = torch.from_numpy(embed_crops(network, data.images[order[chosen]]))
    sums = torch.zeros(len(head.centres), embeddings.shape[1]).index_add_(0, torch.from_numpy(rows[chosen]), embeddings)
    # A little of the random start stays, to tell sub-centres apart.
    head.centres.mul_(0.1).add_(functional.normalize(sums).repeat(1, head.sub_centres).to(head.centres))
