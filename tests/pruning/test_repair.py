import copy
import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from facekit.jobs.resume_file import ResumeFile
from facekit.pruning.allocation.damage import measured_damage
from facekit.pruning.budget import Budget
from facekit.pruning.criteria.magnitude import Magnitude
from facekit.pruning.graph.surgery import cut
from facekit.pruning.pruner import Pruner
from facekit.pruning.repair import recovery
from facekit.pruning.repair.folding import fold_norms, skipping
from facekit.pruning.repair.lockstep import layer_by_layer
from facekit.pruning.repair.merging import merge_into_kept
from facekit.pruning.repair.recovery import Recovery

BRIEF = Pruner(Magnitude(), Budget(macs=0.4, spread="uniform"), recovery=Recovery(steps=12), multiple=4)


def test_folded_norms_change_nothing_and_know_their_new_input(small, probe):
    images = torch.cat(probe.pieces)
    small.stem[1].running_mean, small.stem[1].running_var = (
        statistic(small.stem[0](images), (0, 2, 3)).detach() for statistic in (torch.mean, torch.var)
    )
    expected, idle = small(images), fold_norms(small, probe.example)
    assert idle == ["stem.1", "expand.1", "project.1", "down.1"] and small(images).allclose(expected, atol=1e-4)
    with skipping(small, idle):
        assert small(images).allclose(expected, atol=1e-4)
    assert small.stem[1].train()(inside := small.stem[0](images)).allclose(inside, atol=1e-3)


def test_a_norm_stays_if_something_else_reads_its_input(lifelike):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)

        def forward(self, x):
            return self.norm(x := self.layer(x)) + x

    model, images = lifelike(Shared()), torch.randn(2, 3, 4, 4)
    expected = model(images)
    assert fold_norms(model, images) == [] and model(images).allclose(expected)


def test_a_copy_of_a_channel_is_merged_without_loss(subject):
    group, model = subject.groups[2], subject.model
    for tensor in model.down.state_dict().values():
        if tensor.ndim:
            tensor[12:] = tensor[:12]
    kept, (merged, naive) = {group: torch.arange(12)}, (copy.deepcopy(model) for _ in range(2))
    merge_into_kept(merged, kept, subject.moments)
    cut(merged, kept), cut(naive, kept)
    assert measured_damage(merged, model, subject.probe) < 1e-4 < 0.1 < measured_damage(naive, model, subject.probe)


@torch.no_grad()
def test_each_layer_sees_the_changes_made_before_it():
    model, batches = (
        nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3))),
        [torch.ones(1, 1), -torch.ones(2, 1)],
    )
    seen = []
    for layer, read in zip(model, layer_by_layer(model, ["0", "1", "2"], batches), strict=True):
        seen.append(torch.cat(read).flatten().tolist())
        layer.weight.fill_(3)
    assert seen == [[1, -1, -1], [3, -3, -3], [9, -9, -9]] and model(batches[0]) == 27


def test_a_killed_recovery_goes_on_from_its_file(small, probe, device, tmp_path, monkeypatch):
    def counted(limit):
        def stream():
            for images in probe.stream():
                if next(drawn) == limit:
                    raise KeyboardInterrupt
                yield images

        return replace(probe, stream=stream)

    monkeypatch.setattr(recovery, "REPORT_SECONDS", 0)
    file, drawn = ResumeFile.beside(tmp_path / "m.onnx", small, BRIEF), itertools.count()
    with pytest.raises(KeyboardInterrupt):
        BRIEF.prune(small, counted(recovery.CHECK_BATCHES + 8), device, journal=file)
    assert file.read()["progress"]["step"] == 8
    assert ResumeFile.beside(tmp_path / "m.onnx", small, replace(BRIEF, multiple=8)).read() is None
    monkeypatch.setattr(Magnitude, "scores", None)
    drawn = itertools.count()
    resumed = BRIEF.prune(small, counted(None), device, journal=file)
    assert next(drawn) == recovery.CHECK_BATCHES + 4 and resumed.share <= 0.4
    assert {state["steps"] for state in file.read()["progress"]["optimizer"]["state"].values()} >= {11}


# A script, since autograd does not survive a fork.
ONE_OF_TWO = """
import copy, itertools, sys, torch
from torch import nn
from facekit.pruning.embedding_probe import embedding_probe
from facekit.pruning.repair.recovery import Recovery, Run
from facekit.pruning.team import Team

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
torch.manual_seed(0)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
parent = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(32, 12)).eval()
child, seen = copy.deepcopy(parent), []
child[0].weight.data *= 0.5
before = child[0].weight.detach().clone()
stream = lambda: (seen.append(torch.randn(32, 3, 8, 8)) or seen[-1] for _ in itertools.count())
probe = embedding_probe(parent, [(torch.randn(32, 3, 8, 8), None)], stream)
Recovery(steps=24).run(child, parent, probe, Run(team=Team(rank, 2)))
torch.save((seen[-1], child[0].weight.detach() - before), f"{folder}/{rank}.pt")
"""


def test_two_processes_recover_one_model_from_different_pictures(tmp_path):
    processes = [subprocess.Popen([sys.executable, "-c", ONE_OF_TWO, rank, tmp_path]) for rank in "01"]
    try:
        assert [each.wait(120) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    (images, change), (other_images, other_change) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert not images.equal(other_images) and change.equal(other_change) and change.abs().mean() > 1e-4
