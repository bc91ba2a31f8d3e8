"""A teacher's inner features, made small enough to keep, and the loss with which a student learns them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from facekit.models.window import margins_of
from facekit.network import Network
from facekit.pruning.probe import evaluating, layer_inputs
from facekit.pruning.repair.hints import stage_ends

STAGES = 2
# Of a map's channels, only the principal components are kept.
COMPONENTS = 64
# Samples along each side of a cell of the student's map.
SAMPLES = 4


class FeatureLesson(nn.Module):
    """One of the teacher's maps, which a linear layer must predict from the student's. Any two networks will do."""

    def __init__(self, names: tuple[str, str], student_map: Tensor, teacher_map: Tensor, view: Tensor) -> None:
        super().__init__()
        self.student_layer, self.teacher_layer = names
        channels, *self._size = student_map.shape[1:]
        self._components = min(COMPONENTS, teacher_map.shape[1])
        # The teacher saw no mirror image, so the student's view of one gets a prediction of its own.
        self.predict = nn.Conv2d(channels, 2 * self._components, 1)
        self._grid = functional.affine_grid(view[None], [1, 1, *(SAMPLES * x for x in self._size)], False)
        self._mean = self._basis = torch.empty(0)

    def fit(self, maps: Tensor) -> None:
        """Find the principal components of these maps of the teacher's, scaled to a mean variance of one."""
        maps = maps.float().cpu()
        self._mean = maps.mean(0)
        rows = (maps - self._mean).movedim(1, -1).flatten(0, 2)
        variances, directions = (x[..., -self._components :] for x in torch.linalg.eigh(rows.T @ rows / len(rows)))
        self._basis = (directions / variances.mean().clamp(min=1e-12).sqrt()).T[:, :, None, None]

    def targets(self, maps: Tensor) -> Tensor:
        """The teacher's maps as components, on the student's grid."""
        reduced = functional.conv2d(maps.float().cpu() - self._mean, self._basis)
        grid = self._grid.expand(len(maps), -1, -1, -1)
        fine = functional.grid_sample(reduced, grid, padding_mode="border", align_corners=False)
        return functional.avg_pool2d(fine, SAMPLES).half()

    def forward(self, maps: Tensor, targets: Tensor, mirrored: Tensor) -> Tensor:
        """For each photo, the share of the teacher's variance that the student misses."""
        plain, of_mirror = self.predict(maps).float().chunk(2, 1)
        predicted = torch.where(mirrored[:, None, None, None], of_mirror.flip(3), plain)
        return (predicted - targets).square().mean((1, 2, 3))


def feature_lessons(student: Network, teacher: Network) -> Sequence[FeatureLesson]:
    """One for each of the last stages. A network without convolutions has none."""
    ours, theirs = _last_maps(student), _last_maps(teacher)
    view = torch.linalg.solve(_field(teacher), _field(student))[:2]
    return [FeatureLesson((a, b), ours[a], theirs[b], view) for a, b in zip(ours, theirs, strict=False)]


@torch.no_grad()
def _last_maps(network: Network) -> dict[str, Tensor]:
    with evaluating(network.module):
        names = stage_ends(network.module, network.example)[:STAGES]
        with layer_inputs(network.module, set(names)) as read:
            network.module(network.example)
    return {name: read[name] for name in names}


def _field(network: Network) -> Tensor:
    """The affine map from the part of a crop that the network reads to the whole crop, both from -1 to 1."""
    top, bottom, left, right = max(map(margins_of, network.module.modules()))
    height, width = network.card.crop_size
    across = [1 - (left + right) / width, 0, (left - right) / width]
    down = [0, 1 - (top + bottom) / height, (top - bottom) / height]
    return torch.tensor([across, down, [0, 0, 1.0]])
