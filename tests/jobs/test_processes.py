"""Training as real processes: several at once, killed and resumed."""

import itertools
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from facekit.network import Network
from facekit.runtime.model_file import ModelFile

FACEKIT = shutil.which("facekit", path=os.path.dirname(sys.executable))
TINY = ["backbone.width=0.25", "backbone.blocks=[1,1,1,1]", "backbone.input_size=[32,32]", "batch_size=12"]
# Everything that holds state: AdaFace's statistics, sampled centres, a mask and momentum.
STATEFUL = ["head=adaface", "head.sample_rate=0.7", "pruning=dynamic_mask", "trainer.accumulate_grad_batches=2"]
MEDDLING = """
import os, shutil, signal, sys, torch
from facekit.cli.main import main
from facekit.tasks.recognition.module import RecognitionModule
step = RecognitionModule.training_step
def watched(self, batch, index):
    if (self.current_epoch, index) == (2, 0):
        head = self.head
        momentum = self.trainer.optimizers[0].state[head.centres]["exp_avg"]
        torch.save((head.centres.data, momentum, self.backbone.state_dict()), f"{os.environ['NOTE']}{self.global_rank}")
    if os.environ["NOTE"] == f"kill at {self.current_epoch} {index}":
        os.killpg(0, signal.SIGKILL)
    if (os.environ["NOTE"], index, self.global_rank) == ("out=a", 10, 0):
        shutil.copy("a/checkpoints/last.ckpt", "early.ckpt")
    return step(self, batch, index)
RecognitionModule.training_step = watched
sys.exit(main())
"""
# Importing torch and Lightning takes longer than these runs, so their processes are forked from one that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["facekit.jobs.train", "facekit.cli.hydra_bridge", "onnxscript.optimizer"])
AS_IF_NEW = """
import multiprocessing, os, runpy, sys, torch
from pytorch_lightning.utilities import rank_zero_only
os.setpgid(0, 0)
os.chdir(folder)
os.environ.update(variables)
torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
rank_zero_only.rank = int(variables.get("LOCAL_RANK", 0))
multiprocessing.set_start_method(None, force=True)
sys.argv = ["meddling.py", *arguments]
runpy.run_path("meddling.py", run_name="__main__")
"""


@pytest.fixture
def train(att, tmp_path):
    return ["train", f"data.root={att}", "data.holdout=0.3", "trainer.accelerator=cpu", *TINY]


def run(command, folder):
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, timeout=400, process_group=0)


def meddle(arguments, folder, note, processes=1):
    """Run MEDDLING, and return its exit statuses. If there are fewer `processes` than devices, Lightning adds them."""
    (folder / "meddling.py").write_text(MEDDLING)
    # The same threads as here, or sums would round differently.
    variables = os.environ | {"NOTE": note, "MASTER_PORT": free_port(), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    forks = []
    for rank in range(processes):
        own = variables | ({"LOCAL_RANK": str(rank)} if processes > 1 else {})
        forks.append(
            FORKS.Process(target=exec, args=(AS_IF_NEW, {"arguments": arguments, "folder": folder, "variables": own}))
        )
        forks[-1].start()
    for fork in forks:
        fork.join(200)
        fork.kill()
    return [fork.exitcode for fork in forks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return a.equal(b) if isinstance(a, torch.Tensor) else a == b


def test_a_run_killed_inside_an_epoch_and_after_one_resumes_to_the_same_weights(train, facekit, tmp_path):
    # 42 batches an epoch, with a checkpoint after the 16th.
    settings = [*train, *STATEFUL, "trainer.max_epochs=2", "data.workers=1", "batch_size=2", "checkpoint_minutes=0"]
    for place, step in (("0 21", 8), ("1 1", 21)):
        assert meddle([*settings, "out=b", "resume=auto"], tmp_path, f"kill at {place}") == [-9]
        assert torch.load(tmp_path / "b/checkpoints/last.ckpt")["global_step"] == step
    resumed = facekit(*settings, "out=b", "resume=auto")
    assert "Epoch 2" in resumed.err and "Epoch 1" not in resumed.err
    assert facekit(*settings, "out=a").status == 0
    a, b = (torch.load(tmp_path / name / "checkpoints/last.ckpt") for name in "ab")
    assert a["state_dict"]["head.margin.std"] != 100 and same(a["state_dict"], b["state_dict"])
    assert same(a["optimizer_states"][0], b["optimizer_states"][0])
    assert (tmp_path / "b/metrics.1.csv").exists()


def test_two_processes_resume_inside_an_epoch_to_the_same_weights(att, tiny, tmp_path):
    settings = [f"model={tiny}", f"data.root={att}", "data.holdout=0.3", "batch_size=2", "head.sample_rate=0.7"]
    settings += ["trainer.devices=2", "trainer.max_epochs=1", "checkpoint_minutes=0"]
    # The first run goes on to the end, and leaves a copy of the checkpoint from which the second starts.
    assert meddle(["train", *settings, "out=a"], tmp_path, "out=a", 2) == [0, 0]
    assert meddle(["train", *settings, "out=b", "resume=early.ckpt"], tmp_path, "") == [0]
    early, a, b = (
        torch.load(tmp_path / x) for x in ("early.ckpt", "a/checkpoints/last.ckpt", "b/checkpoints/last.ckpt")
    )
    assert (early["global_step"], b["global_step"]) == (8, 21) and same(a["state_dict"], b["state_dict"])


def test_two_processes_resume_on_one_and_on_three(train, tmp_path):
    command = [*train, *STATEFUL, "trainer.max_epochs=3"]
    assert meddle([*command, "trainer.devices=2", "out=two", "trainer.max_epochs=2"], tmp_path, "", 2) == [0, 0]
    saved = torch.load(tmp_path / "two/checkpoints/last.ckpt")
    moments = saved["optimizer_states"][0]["state"]
    momentum = moments[max(moments)]["exp_avg"]
    assert momentum.shape == (14, 128) and momentum[:7].any() and momentum[7:].any()
    for count in (1, 3):
        resume = ["resume=two/checkpoints/last.ckpt", f"trainer.devices={count}", f"out=on{count}"]
        assert meddle([*command, *resume], tmp_path, f"note{count}-", count) == [0] * count
        centres, moments, weights = zip(*(torch.load(tmp_path / f"note{count}-{x}") for x in range(count)), strict=True)
        assert torch.cat(centres).equal(saved["state_dict"]["head.centres"]) and torch.cat(moments).equal(momentum)
        assert all(same(weights[0], others) for others in weights[1:])


OWN_HEAD = """
import torch
from facekit.models.heads.margin_head import MarginHead
from facekit.training.mask_callback import MaskCallback
class Head(MarginHead):
    pass
def note(self, trainer, module):
    torch.save(dict(module.backbone.named_parameters()), f"weights{trainer.global_rank}")
MaskCallback.on_train_end = note
"""


def test_two_processes_mask_and_cut_alike_and_export_once(train, att, tmp_path):
    rows = [f"{file.relative_to(att)},{900 * int(file.parent.name[1:])}\r\n" for file in sorted(att.glob("*/*"))]
    (tmp_path / "list.csv").write_text("".join(rows))
    (tmp_path / "own_head.py").write_text(OWN_HEAD)
    (tmp_path / "mine/head").mkdir(parents=True)
    (tmp_path / "mine/head/own.yaml").write_text("defaults: [arcface, _self_]\n_target_: own_head.Head\n")
    cut = ["pruning=[dynamic_mask,gradient_count]", "budget.macs=0.6", "cut.multiple=4", "recover.steps=2"]
    settings = ["trainer.devices=2", "trainer.max_epochs=2", "finetune.epochs=1", "head=own", "--config-dir", "mine"]
    outcome = run([FACEKIT, *train, "data.list=list.csv", *cut, *settings, "--json"], tmp_path)
    parent, child = json.loads(outcome.stdout.splitlines()[-1]).values()
    (folder,) = (tmp_path / "runs").iterdir()
    weight = Network.load(folder / "model.ckpt").module.blocks[3].expand[0].weight
    assert child["macs"] <= 0.6 * parent["macs"] and (weight == 0).float().mean() >= 0.1
    assert same(torch.load(tmp_path / "weights0"), torch.load(tmp_path / "weights1"))
    assert len(torch.load(folder / "checkpoints/last.ckpt")["classes"]) == 14 and (folder / "report.html").exists()


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_a_launcher_s_processes_make_one_run(train, att, tmp_path, launcher):
    # 29 photos divide evenly into neither processes nor batches.
    photos = sorted(att.glob("s[1-5]/*"))[:29]
    pairs = [f"{a},{b},{int(a.parent == b.parent)}\n" for a, b in itertools.combinations(photos, 2)]
    shutil.copytree(att, tmp_path / "unseen")
    (tmp_path / "pairs.csv").write_text("".join(pairs).replace(str(att), "unseen"))
    settings = [*train, "eval.pairs=pairs.csv", "batch_size=4", "minutes=0.01", "trainer.max_epochs=1000"]
    if launcher == "torchrun":
        start = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
        assert run([sys.executable, *start, "-m", "facekit", *settings], tmp_path).returncode == 0
    else:
        job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
        job |= {"SLURM_JOB_NAME": "faces", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **os.environ}
        machines = [
            subprocess.Popen([FACEKIT, *settings], cwd=tmp_path, env=job | {"SLURM_PROCID": x, "SLURM_NODEID": x})
            for x in "01"
        ]
        assert [machine.wait(400) for machine in machines] == [0, 0]
    (folder,) = (tmp_path / "runs").iterdir()
    checkpoint = torch.load(folder / "checkpoints/last.ckpt")
    assert checkpoint["global_step"] <= 15 * (checkpoint["epoch"] + 1) and checkpoint["seconds"] >= 0.6
    # The threshold counts only photos that were embedded, so this shows that validation saw each once.
    assert ModelFile.open(folder / "model.onnx").card.calibration.impostor_pairs == (29**2 - 4 * 6**2 - 5**2) // 2
