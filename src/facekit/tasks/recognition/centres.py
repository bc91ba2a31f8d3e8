import numpy as np
import torch
from torch.nn import functional

from facekit.data.dataset import CropDataset
from facekit.models.heads.margin_head import MarginHead
from facekit.network import Network
from facekit.tasks.recognition.probe import embed_crops

PHOTOS_EACH = 4


@torch.no_grad()
def start_centres(head: MarginHead, network: Network, data: CropDataset) -> None:
    """Put each class centre at its person's mean embedding. Random centres would pull a trained model apart."""
    assert data.labels is not None
    order = np.argsort(data.labels, kind="stable")
    rows = data.labels[order].astype(np.int64) - head.shard.start
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)
    chosen = (place < PHOTOS_EACH) & (rows >= 0) & (rows < len(head.centres))
    embeddings = torch.from_numpy(embed_crops(network, data.images[order[chosen]]))  # type: ignore[call-overload]
    sums = torch.zeros(len(head.centres), embeddings.shape[1]).index_add_(0, torch.from_numpy(rows[chosen]), embeddings)
    # A little of the random start stays, to tell sub-centres apart.
    head.centres.mul_(0.1).add_(functional.normalize(sums).repeat(1, head.sub_centres).to(head.centres))
