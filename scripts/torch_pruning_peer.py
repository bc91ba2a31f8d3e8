"""Torch-Pruning as its documentation uses it, followed by the usual embedding distillation."""

import copy
import time

import torch
import torch_pruning as tp

from facekit.models.fast_cpu import has_fast_bfloat16
from facekit.pruning.allocation.damage import damage_meter
from facekit.pruning.repair.statistics import reestimate_batch_norm

VARIANTS = [f"{importance}-{scope}" for importance in ("magnitude", "taylor") for scope in ("local", "global")]
RATES, TRIAL_STEPS = (3e-5, 1e-4, 3e-4, 1e-3), 12


def cut(dense, example, variant, ignored, ratio):
    """A pruned copy. For Taylor's importance, `dense` holds gradients."""
    importance, scope = variant.split("-")
    model = copy.deepcopy(dense)
    for copied, original in zip(model.parameters(), dense.parameters(), strict=True):
        copied.grad = None if original.grad is None else original.grad.clone()
    tp.pruner.BasePruner(
        model,
        example,
        tp.importance.GroupTaylorImportance() if importance == "taylor" else tp.importance.GroupMagnitudeImportance(),
        pruning_ratio=ratio,
        global_pruning=scope == "global",
        # Its README advises this for global pruning, and a multiple for speed.
        isomorphic=scope == "global",
        round_to=16,
        ignored_layers=[model.get_submodule(name) for name in ignored],
    ).step()
    model.zero_grad()
    return model


def cut_in_time(dense, example, variant, ignored, goal, stopwatch):
    """The lowest ratio that is measured to reach the share of the time, by bisection."""
    low, high = 0.0, 0.8
    for _ in range(6):
        middle = (low + high) / 2
        (share,) = stopwatch([cut(dense, example, variant, ignored, middle)])
        low, high = (low, middle) if share <= goal else (middle, high)
    return cut(dense, example, variant, ignored, high)


def best_cut(dense, probe, ignored, goal, stopwatch):
    """Of the four variants, the one that is closest to its parent once BatchNorm's statistics are renewed."""
    for batch in probe.batches[:4]:
        probe.loss(dense, batch).backward()
    damage, results = damage_meter(dense, probe, probe.pieces[-8:]), []
    for variant in VARIANTS:
        child = cut_in_time(dense, probe.example, variant, ignored, goal, stopwatch)
        renewed = copy.deepcopy(child)
        reestimate_batch_norm(renewed, (images for images, _ in probe.batches[:4]))
        results += [(damage(model), variant, model) for model in (child, renewed)]
        print(f"{variant}: a squared error of {results[-2][0]:.3f}, or {results[-1][0]:.3f} with new statistics")
    dense.zero_grad()
    return min(results, key=lambda result: result[0])[2]


def best_rate(child, parent, probe):
    damage, errors = damage_meter(parent, probe, probe.pieces[-8:]), {}
    for lr in RATES:
        distil(trial := copy.deepcopy(child), parent, probe, lr, lambda step: step / TRIAL_STEPS)
        errors[lr] = damage(trial)
    print("Squared error by learning rate:", {lr: round(error, 3) for lr, error in errors.items()})
    return min(errors, key=errors.get)


def for_minutes(minutes):
    start = time.monotonic()
    return lambda _: (time.monotonic() - start) / (60 * minutes)


def distil(child, parent, probe, lr, done_after):
    """AdamW on facekit's own pictures and loss, with a warm-up and a linear decay. Returns the number of steps.

    BatchNorm's statistics stay frozen, since augmented pictures would shift them away from those of real faces.
    """
    child, parent = (model.eval().to(memory_format=torch.channels_last) for model in (child, parent))
    optimizer = torch.optim.AdamW(child.requires_grad_().parameters(), lr, weight_decay=0, fused=True)
    for step, images in enumerate(probe.stream()):
        if (done := done_after(step)) >= 1:
            return step
        with torch.autocast("cpu", enabled=has_fast_bfloat16(images.device)):
            with torch.no_grad():
                wanted = parent(images)
            found = child(images)
        optimizer.param_groups[0]["lr"] = lr * min(max(10 * done, (step + 1) / 25), 1) * (1 - done)
        optimizer.zero_grad()
        probe.miss(found, wanted).square().sum(1).mean().backward()
        optimizer.step()
