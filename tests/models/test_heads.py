"""Each head against its formula in a plain loop, and Partial FC against the plain head."""

import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from facekit.jobs.configuration import compose
from facekit.jobs.settings import build
from facekit.models.heads.adaface import AdaFace
from facekit.models.heads.combined import Combined
from facekit.models.soap import Soap
from facekit.optim.sampled_rows import SampledRows


def arcface(theta, _):
    return math.cos(theta + 0.5) if theta < math.pi - 0.5 else math.cos(theta) - 0.5 * math.sin(0.5)


FORMULAS = {
    "arcface": arcface,
    "subcentre": arcface,
    "cosface": lambda theta, _: math.cos(theta) - 0.4,
    "combined": lambda theta, _: math.cos(theta + 0.3) - 0.2,
    "adaface": lambda theta, z: math.cos(min(max(theta - 0.4 * z, 1e-3), math.pi - 1e-3)) - 0.4 * (1 + z),
}


def head_named(name, classes=5, **settings):
    torch.manual_seed(0)
    return build(compose("train", [f"head={name}"]).head, classes=classes, embedding_size=8, **settings)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_loss_follows_the_formula(name):
    head = head_named(name)
    embeddings, labels = torch.randn(6, 8) * torch.tensor([0.1, 1, 10, 30, 100, 300])[:, None], [0, 1, 4, 4, 2, 3]
    norms = [math.hypot(*row) for row in embeddings.tolist()]
    mean, std = 0.99 * 20 + 0.01 * np.mean(norms), 0.99 * 100 + 0.01 * np.std(norms, ddof=1)
    total = 0
    for row, norm, label in zip(embeddings.tolist(), norms, labels, strict=True):
        cosines = [
            max(np.dot(row, centre) / norm / math.hypot(*centre) for centre in centres)
            for centres in head.centres.view(5, 3 if name == "subcentre" else 1, 8).tolist()
        ]
        z = min(max(0.333 * (norm - mean) / (std + 1e-3), -1), 1)
        cosines[label] = FORMULAS[name](math.acos(cosines[label]), z)
        total += math.log(sum(math.exp(64 * x) for x in cosines)) - 64 * cosines[label]
    assert head(embeddings, torch.tensor(labels)).item() == pytest.approx(total / 6, rel=1e-5)


@pytest.mark.parametrize("norm", [0.0, 20.0, 1000.0])
@pytest.mark.parametrize("name", [*FORMULAS, "sphere"])
def test_the_target_never_rises_nor_passes_the_cosine(name, norm):
    margin = Combined(2.5, 0, 0) if name == "sphere" else head_named(name).margin
    if isinstance(margin, AdaFace):
        margin.eval().std.fill_(1)
    cosines = torch.linspace(0, math.pi, 500, dtype=torch.float64).cos()
    found = margin(cosines, torch.full_like(cosines, norm))
    assert (found.diff() <= 0).all() and (found <= cosines + 1e-6).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [1, -1, 0])
def test_every_head_stays_finite_at_the_extremes(dtype, factor):
    for name in FORMULAS:
        head = head_named(name, classes=4)
        head.centres.data = torch.eye(4, 8).repeat(1, head.sub_centres)
        embeddings = (factor * torch.eye(4, 8)).to(dtype).requires_grad_()
        loss = head(embeddings, torch.arange(4))
        loss.backward()
        assert loss.isfinite() and embeddings.grad.isfinite().all() and head.centres.grad.isfinite().all(), name


def test_sampling_keeps_the_batch_s_classes_and_is_the_plain_head_on_them():
    head = head_named("arcface", classes=100, sample_rate=0.1)
    embeddings, labels = torch.randn(4, 8), torch.tensor([99, 3, 50, 3])
    loss = head(embeddings, labels)
    loss.backward()
    rows = head.centres.grad.coalesce().indices()[0].tolist()
    assert len(rows) == 10 and {3, 50, 99} <= set(rows)
    plain = head_named("arcface", classes=10)
    plain.centres.data = head.centres.data[rows]
    assert plain(embeddings, torch.tensor([rows.index(x) for x in labels])).item() == pytest.approx(loss.item())


@pytest.mark.parametrize("make", [lambda x: torch.optim.SGD(x, 0.1, 0.9, weight_decay=0.1), torch.optim.AdamW, Soap])
def test_sampled_rows_step_as_if_alone_and_the_others_rest(make):
    whole = torch.nn.Parameter(torch.randn(6, 3))
    start, rows = copy.deepcopy(whole), torch.tensor([1, 4])
    alone = torch.nn.Parameter(whole.detach()[rows])
    ours, plain = make([("centres", whole)]), make([("centres", alone)])
    for _ in range(3):
        # Twice, as accumulation does.
        for _ in range(2):
            torch.nn.functional.embedding(rows, whole, sparse=True).sin().sum().backward()
            alone.sin().sum().backward()
        sampled = SampledRows(ours, whole)
        ours.step(), plain.step(), plain.zero_grad(), sampled.put_back()
    assert whole[rows].allclose(alone) and whole[[0, 2, 3, 5]].equal(start[[0, 2, 3, 5]])


SHARED_OUT = """
import copy, sys, torch
from facekit.models.heads.adaface import AdaFace
from facekit.models.heads.arcface import ArcFace
from facekit.models.heads.margin_head import MarginHead
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
for margin, sub_centres, labels in ((ArcFace(), 1, [0, 6, 3, 3, 2, 5]), (AdaFace(), 3, [6, 6, 5, 4, 4, 6])):
    plain, layer = MarginHead(margin, 7, 8, sub_centres=sub_centres), torch.nn.Linear(4, 8)
    plain.centres.data.normal_()
    ours, together = copy.deepcopy(plain), torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    ours.share_out(rank, 2)
    inputs, labels = torch.randn(6, 4), torch.tensor(labels)
    expected, found = plain(layer(inputs), labels), ours(together(inputs.chunk(2)[rank]), labels.chunk(2)[rank])
    expected.backward(), found.backward()
    assert len(ours.centres) == 3 + rank
    for a, b in (
        (found, expected),
        (together.module.weight.grad, layer.weight.grad),
        (ours.shard.whole(ours.centres.grad), plain.centres.grad),
    ):
        print(float((a - b).detach().abs().max()))
"""


def test_two_processes_give_the_loss_and_gradients_of_one(tmp_path):
    command = [sys.executable, "-c", SHARED_OUT]
    ranks = [subprocess.Popen([*command, x, (tmp_path / "meet").as_uri()], stdout=subprocess.PIPE) for x in "01"]
    gaps = [float(x) for rank in ranks for x in rank.communicate(timeout=120)[0].split() if x[:1].isdigit()]
    print(gaps)
    assert len(gaps) >= 12 and max(gaps) <= 1e-5
