"""Torch-Pruning as its documentation uses it, followed by the usual embedding distillation."""

import copy
import functools
import itertools
import time

import torch
import torch_pruning as tp
from safetensors.torch import load_file

from facekit.data.dataset import CropDataset
from facekit.data.loaders import Loading
from facekit.models.backbones.mobilefacenet import MobileFaceNet
from facekit.models.fast_cpu import has_fast_bfloat16, keep_freed_memory
from facekit.network import Network
from facekit.pruning.embedding_probe import instance_loss
from facekit.pruning.graph.layers import trace_layers
from facekit.pruning.probe import unit_embedding


class WithBatchNorm(MobileFaceNet):
    """The same weights before BatchNorm was folded away: its importances and its fine-tuning both use them."""

    def __init__(self, weights):
        super().__init__((112, 96))
        self.load_state_dict(load_file(weights))

    def forward(self, images):
        return super().forward(images[..., 8:104] * (127.5 / 128))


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
        # Its README advises this for global pruning, and multiples of 8 for speed.
        isomorphic=scope == "global",
        round_to=8,
        ignored_layers=[model.get_submodule(name) for name in ignored],
    ).step()
    model.zero_grad()
    return model


def prune(dense, variant, share, batches):
    """The lowest ratio that reaches the share of MACs."""
    example = batches[0][:1]
    allowed = share * _macs(dense, example)
    dense.zero_grad()
    if variant.startswith("taylor"):
        for images in batches:
            instance_loss(dense, (images, None)).backward()

    at = functools.partial(cut, dense, example, variant, ["embed"])
    low, high = 0.0, 0.8
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (low, middle) if _macs(at(middle), example) <= allowed else (middle, high)
    return at(high)


def _macs(model, example):
    return sum(layer.macs for layer in trace_layers(model, example))


def distil(child, parent, crops, minutes, lr):
    """AdamW on the cosine to the parent's embedding, with a warm-up and a linear decay."""
    child.train().to(memory_format=torch.channels_last)
    teacher = parent.module.eval().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(child.parameters(), lr, weight_decay=0, foreach=True)
    start = time.monotonic()
    for step, (batch, _) in enumerate(Loading(32).endless(crops), 1):
        if (done := (time.monotonic() - start) / (60 * minutes)) >= 1:
            return step
        images = parent.inputs(batch)
        with torch.no_grad(), torch.autocast("cpu", enabled=has_fast_bfloat16(images.device)):
            wanted = unit_embedding(teacher(images))
        # With torch's own backward kernels this net trains faster in fp32 than in bf16.
        loss = 1 - (unit_embedding(child(images)) * wanted).sum(1).mean()
        optimizer.param_groups[0]["lr"] = lr * min(step / 25, 1) * (1 - done)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def run(parent_file, weights, files, variant, share, minutes, lr):
    torch.manual_seed(0)
    # Our allocator setting, augmentation and folded teacher all help, so it gets them too.
    keep_freed_memory()
    parent = Network.load(parent_file)
    plain = CropDataset(files, (112, 112))
    batches = [parent.inputs(batch) for batch, _ in itertools.islice(Loading(32).endless(plain), 16)]
    child = prune(WithBatchNorm(weights).eval(), variant, share, batches)
    steps = distil(child, parent, CropDataset(files, (112, 112), augment="recovery"), minutes, lr)
    print(f"Distilled for {steps} steps")
    return parent.child(child.eval(), variant)
