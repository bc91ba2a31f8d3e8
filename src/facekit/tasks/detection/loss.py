"""The detection loss. Each face goes to the nearby predictions that already fit it best, as in YOLOX's SimOTA.

That needs no table of sizes, so it suits an imported detector whatever assignment first trained it.
"""

import torch
from torch import Tensor
from torchvision.ops import box_iou, distance_box_iou_loss

from facekit.tasks.detection.predictions import Predictions
from facekit.tasks.detection.scene_crops import COUNTS

# In strides from a face's centre.
REACH = 1.5
MAX_A_FACE = 9
BOX_WEIGHT, LANDMARK_WEIGHT = 3.0, 15.0


def detection_loss(predicted: Predictions, faces: Tensor) -> Tensor:
    """`faces` is [picture, face, 15], as `SceneCrops` gives it."""
    assigned = [_assign(predicted, picture, rows[rows[:, 2] > rows[:, 0]]) for picture, rows in enumerate(faces)]
    overlap, heard, targets = (torch.stack(parts) for parts in zip(*assigned, strict=True))
    positive = targets[..., COUNTS] > 0
    wanted, quality = targets[positive], predicted.quality
    # By hand, since the outputs are past their sigmoid and torch's own refuses autocast.
    entropy = overlap * (quality + 1e-9).log() + (1 - overlap) * (-0.999 * quality).log1p()
    boxes = distance_box_iou_loss(predicted.boxes[positive], wanted[:, :4], "sum")
    marked = wanted[:, COUNTS + 1 :].isfinite().all(1)
    misses = predicted.landmarks[positive][marked] - wanted[marked, COUNTS + 1 :]
    landmarks = (misses.abs().mean(1) / box_sizes(wanted[marked])).sum()
    return (BOX_WEIGHT * boxes + LANDMARK_WEIGHT * landmarks - (entropy * heard).sum()) / max(len(wanted), 1)


def box_sizes(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:4] - boxes[..., :2]).clamp(min=1).prod(-1).sqrt()


@torch.no_grad()
def _assign(predicted: Predictions, picture: int, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each prediction: the quality that it should have, whether that is asked of it, and its face or zeros."""
    quality = predicted.quality[picture]
    if not len(faces):
        return torch.zeros_like(quality), torch.ones_like(quality), faces.new_zeros(len(quality), faces.shape[1])
    centres = (faces[:, None, :2] + faces[:, None, 2:4]) / 2
    near = ((predicted.anchors - centres).abs() <= REACH * predicted.strides).all(2)
    overlaps = box_iou(faces[:, :4], predicted.boxes[picture]).nan_to_num().clamp(0, 1)
    counts = faces[:, COUNTS, None] > 0
    fit, best = (((overlaps + 1e-3) ** 3 * (quality + 1e-6).sqrt()) * (near & counts)).topk(MAX_A_FACE)
    # A face that is found well takes more predictions.
    wanted = overlaps.gather(1, best).sum(1, keepdim=True).clamp(min=1)
    taken = (torch.arange(MAX_A_FACE, device=fit.device) + 0.5 < wanted) & (fit > 0)
    claims = torch.full_like(overlaps, -1).scatter_(1, best, torch.where(taken, overlaps.gather(1, best), -1))
    overlap, face = claims.max(0)
    positive = overlap >= 0
    excused = ((overlaps > 0.3) & ~counts).any(0) & ~positive
    return overlap.clamp(min=0), (~excused).float(), torch.where(positive[:, None], faces[face], 0)
