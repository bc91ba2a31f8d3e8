"""One cut: score, choose the widths, remove, refit."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from facekit.core.errors import FacekitError
from facekit.pruning.criteria.base import Criterion, Scores, best
from facekit.pruning.graph.blocks import without_block
from facekit.pruning.graph.layers import trace_layers, weighted
from facekit.pruning.graph.surgery import ChannelGroup, Kept, cut, silence
from facekit.pruning.graph.swaps import swapped
from facekit.pruning.graph.trimming import trimmed
from facekit.pruning.probe import Probe
from facekit.pruning.repair.merging import merge_into_kept
from facekit.pruning.repair.refit import refit
from facekit.pruning.repair.statistics import reestimate_batch_norm
from facekit.pruning.shapes import Parts
from facekit.pruning.subject import Subject


def choose_channels(
    criterion: Criterion,
    subject: Subject,
    width_of: Callable[[ChannelGroup, Tensor], int],
    scores: Scores | None = None,
) -> Kept:
    """`scores` saves scoring the intact model a second time."""
    if not criterion.sequential:
        scores = scores or checked_scores(criterion, subject, subject.groups)
        return {group: best(scores[group], width_of(group, scores[group])) for group in subject.groups}
    kept, so_far = {}, replace(subject, model=copy.deepcopy(subject.model))
    for group in subject.groups:
        current = checked_scores(criterion, so_far, [group])[group]
        kept[group] = best(current, width_of(group, current))
        silence(so_far.model, {group: kept[group]})
    return kept


def checked_scores(criterion: Criterion, subject: Subject, groups: list[ChannelGroup]) -> Scores:
    scores = criterion.scores(subject, groups)
    for group in groups:
        if scores[group].shape != (group.width,) or scores[group].isnan().any():
            raise FacekitError(f"{type(criterion).__name__} gave no number for each channel of {group.name}")
    return scores


@torch.no_grad()
def cut_copy(criterion: Criterion, subject: Subject, kept: Kept, refitting: bool, parts: Parts) -> nn.Module:
    child = copy.deepcopy(subject.model)
    for name, mask in criterion.weight_masks(subject).items():
        weighted(child, name).weight *= mask.to(subject.probe.example.device)
    if refitting:
        merge_into_kept(child, kept, subject.moments)
    staying = cut(child, kept)
    for block in parts.blocks:
        child = without_block(child, block, subject.probe)
    if refitting:
        refit(child, subject.model, subject.layers, staying, subject.probe)
    # These come last, so that the refit compares the same positions and the same values in both models.
    if any(parts.margins):
        example = subject.probe.example
        child = trimmed(child, trace_layers(child, example), example, parts.margins) or child
    return swapped(child, parts.swaps, subject.probe.pieces)


def start_afresh(child: nn.Module, parent: nn.Module, probe: Probe) -> None:
    """Give new weights to every layer that has fewer outputs than it had in the parent."""
    for name, weight in child.named_parameters():
        layer, _, kind = name.rpartition(".")
        if kind == "weight" and weight.shape[:1] != parent.get_parameter(name).shape[:1]:
            # A normalisation of a model's own may have no such method.
            getattr(child.get_submodule(layer), "reset_parameters", lambda: None)()
    reestimate_batch_norm(child, (images for images, _ in probe.batches))
