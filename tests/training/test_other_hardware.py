"""Conditions of GPUs and clusters, brought about on a CPU."""

import multiprocessing
import os
import time
from datetime import timedelta

import pytest
import torch
from pytorch_lightning.accelerators import MPSAccelerator
from torch import distributed, nn

from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.pruning.team import Team
from facekit.tasks.kinds import task_for
from facekit.training.trainer import fit, make_trainer

SMALL = ["backbone.width=0.125", "backbone.blocks=[1,0,0,0]", "backbone.input_size=[16,16]", "data.holdout=0.3"]


@pytest.fixture
def training(att, tmp_path):
    def make(*overrides):
        config = compose("train", [f"data.root={att}", *SMALL, "trainer.max_epochs=1", "batch_size=16", *overrides])
        training = settings.training_of(config, settings.recipe_of(config), None)
        task = task_for(settings.network_of(config, "small"), settings.request_of(config, tmp_path, False, training))
        return make_trainer(tmp_path, [], **config.trainer), task.module(training)

    return make


@pytest.fixture
def slurm(monkeypatch):
    for name, value in {"NTASKS": "1", "JOB_NAME": "faces", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)


def test_apple_s_gpu_is_not_taken_unasked(training, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert training()[0].strategy.root_device.type == "cpu"


def test_a_requeue_s_checkpoint_never_replaces_later_weights(training, slurm):
    trainer, module = training("trainer.max_epochs=2")

    def requeue(*_):
        # What Lightning does on SLURM's signal.
        if trainer.global_step == 2:
            trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))

    module.on_before_backward = requeue
    fit(trainer, module)
    final = module.backbone.stem[0].weight.clone()
    trainer.validate(module, verbose=False)
    assert module.backbone.stem[0].weight.equal(final)


def test_one_overflow_leaves_no_nan_in_running_statistics(training):
    trainer, module = training("head=adaface")

    @torch.no_grad()
    def overflow(*_):
        # As in float16, where the step is skipped but the forward pass has run.
        if trainer.global_step == 2:
            module.head(module.backbone(torch.full((4, 3, 16, 16), torch.inf)), torch.arange(4))

    module.on_before_zero_grad = overflow
    fit(trainer, module)
    assert trainer.global_step == 5 and all(x.isfinite().all() for x in module.state_dict().values())


def test_training_goes_on_without_a_c_compiler(training, monkeypatch):
    def no_compiler(*_):
        raise FileNotFoundError("no working C++ compiler found")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=no_compiler))
    trainer, module = training("compile=true")
    fit(trainer, module)
    assert trainer.global_step == 5


@pytest.mark.parametrize(
    ("variables", "workers"), [({"CPUS_PER_TASK": "12"}, 12), ({"CPU_BIND_LIST": "0xFFF"}, 12), ({}, 1)]
)
def test_cores_that_slurm_gave_one_process_are_not_divided_again(slurm, monkeypatch, variables, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert settings.recipe_of(compose("train", [])).loading.workers == workers


def test_the_others_outwait_the_group_s_timeout_while_the_first_cuts(tmp_path):
    def slow_cut():
        time.sleep(1.5)
        return nn.Linear(4, 2)

    def process(rank):
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        distributed.barrier()
        distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3))
        assert Team(rank, 2).from_first(slow_cut).out_features == 2

    processes = [multiprocessing.get_context("fork").Process(target=process, args=[x], daemon=True) for x in (0, 1)]
    for each in processes:
        each.start()
    assert [each.join(60) or each.exitcode for each in processes] == [0, 0]
