import functools
import itertools
import os
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest

from facekit import FacekitError, Pipeline
from facekit.core.cache import cache_folder
from facekit.runtime import timing, tuning
from facekit.runtime.candidates import sound_sessions
from facekit.runtime.model_file import ModelFile
from facekit.runtime.samples import sample_pixels
from facekit.runtime.sessions import cuda, openvino, table
from facekit.runtime.sessions.base import Choice
from facekit.runtime.sessions.onnxruntime import OnnxRuntimeSession


@pytest.fixture
def machine(monkeypatch):
    """Says whether the cores are free, and lists the clock of each race."""

    class Machine:
        idle, clocks = True, []

    race = tuning._race
    monkeypatch.setattr(tuning, "SECONDS", 0.01)
    monkeypatch.setattr(tuning, "cores_are_free", lambda _: Machine.idle)
    monkeypatch.setattr(tuning, "_race", lambda sessions, clock: Machine.clocks.append(clock) or race(sessions, clock))
    return Machine


@pytest.fixture
def add_runtime(monkeypatch):
    def add(name, kind):
        monkeypatch.setattr(table, kind.__name__, kind, raising=False)
        monkeypatch.setitem(table.TABLE, name, ("onnxruntime", f"{table.__name__}:{kind.__name__}"))

    return add


def choose(path, **settings):
    return tuning.choose(ModelFile.open(path), 1, **settings)


def test_the_choice_is_measured_once_and_a_damaged_cache_heals(tiny, machine):
    face = np.full((16, 16, 3), 90, np.uint8)
    first, again = (Pipeline(tiny).embedder.embed(face[None])[0] for _ in range(2))
    assert len(machine.clocks) == 1 and first == pytest.approx(again)
    for entry in cache_folder().iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    assert Pipeline(tiny).embedder.embed(face[None])[0] @ first > 0.998


def test_a_choice_from_a_busy_machine_is_by_cpu_time_and_lasts_until_it_is_idle(tiny, machine):
    for machine.idle in (False, False, True, True, False):
        choose(tiny)
    assert machine.clocks == [time.process_time, time.perf_counter]
    choose(tiny, again=True)
    assert len(machine.clocks) == 3


def test_work_that_starts_during_the_race_voids_it(tiny, machine, monkeypatch):
    monkeypatch.setattr(tuning, "cores_are_free", lambda _: not machine.clocks)
    choose(tiny)
    assert machine.clocks == [time.perf_counter, time.process_time]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it pins two processes to one core")
def test_a_rival_for_the_core_is_noticed():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            assert not timing.cores_are_free(1)
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)


def test_the_fastest_wins_but_not_by_a_hair():
    now = [0.0]

    def spend(cost):
        now[0] += cost

    for costs, winner in (([3, 1, 1.2], 1), ([1.01, 1, 5], 0), ([1.1, 1], 1)):
        assert timing.fastest([functools.partial(spend, cost) for cost in costs], 0, lambda: now[0]) == winner


def test_a_new_runtime_competes_and_is_left_while_it_does_not_load(tiny, machine, add_runtime):
    class Card(OnnxRuntimeSession):
        REWRITES, present = (), True

        @classmethod
        def precisions(cls):
            if not cls.present:
                raise FacekitError("the card is gone")
            return ("fp32",)

        def load(self):
            return lambda pixels: [pixels[:, 0, 0]]

    add_runtime("card", Card)
    assert choose(tiny).runtime == choose(tiny, runtime="card").runtime == "card"
    Card.present = False
    assert choose(tiny).runtime in ("openvino", "onnxruntime")
    with pytest.raises(FacekitError, match="the card is gone"):
        choose(tiny, runtime="card")
    Card.present = True
    assert choose(tiny).runtime == "card" and len(machine.clocks) == 2


@pytest.mark.parametrize(("gain", "allowed"), [(0.99, True), (0, False)])
def test_bf16_must_keep_a_detectors_face_scores(yunet, add_runtime, gain, allowed):
    class Lossy(OnnxRuntimeSession):
        @classmethod
        def precisions(cls):
            return ("bf16",)

        def run(self, pixels):
            return [output * (gain if index in (3, 4, 5) else 1) for index, output in enumerate(super().run(pixels))]

    add_runtime("lossy", Lossy)
    sessions = sound_sessions(ModelFile.open(yunet), 1, ["onnxruntime", "lossy"], None)
    assert (Choice("lossy", "bf16") in [session.choice for session in sessions]) == allowed


def test_cuda_runs_or_is_refused(tiny):
    if cuda.CUDA in onnxruntime.get_available_providers():
        assert Pipeline(tiny, runtime="cuda").embedder.dimension == 32
    else:
        with pytest.raises(FacekitError, match="onnxruntime-gpu"):
            Pipeline(tiny, runtime="cuda").load(aligned=True)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_package_without_a_gpu_is_passed_over_in_silence(tiny, machine, monkeypatch, capfd):
    create, preloaded = onnxruntime.InferenceSession._create_inference_session, []

    def fail_on_cuda(self, providers, *rest):
        if cuda.CUDA in str(providers):
            raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
        create(self, providers, *rest)

    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", fail_on_cuda)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda.CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(print("Failed to load libcudnn")))
    for name in ("_problem", "_load_libraries"):
        monkeypatch.setattr(cuda, name, functools.cache(getattr(cuda, name).__wrapped__))
    assert choose(tiny).runtime != "cuda" and preloaded
    with pytest.raises(FacekitError, match="no CUDA-capable device"):
        choose(tiny, runtime="cuda")
    assert capfd.readouterr().out == ""


def test_openvino_generates_code_for_few_picture_sizes(yunet, monkeypatch):
    monkeypatch.setattr(openvino, "MAX_SHAPES", 2)
    model, handed_on, run = ModelFile.open(yunet), [], OnnxRuntimeSession.run
    session, reference = (table.open_session(model, Choice(name, "fp32"), 1) for name in ("openvino", "onnxruntime"))
    monkeypatch.setattr(OnnxRuntimeSession, "run", lambda self, x: handed_on.append(x.shape[1]) or run(self, x))
    for height in (32, 64, 96, 32, 128, 96):
        pixels = sample_pixels(model.card, 1, (height, 64))
        assert session.run(pixels)[0] == pytest.approx(run(reference, pixels)[0], abs=1e-4)
    assert handed_on == [96, 128, 96]


def test_each_channel_gets_its_own_scaling(graph_of):
    from facekit.core.card import ModelCard
    from facekit.runtime.engine import Compute, Engine

    card = ModelCard("", input_size=(16, 16), colour="BGR", mean=(1, 2, 3), std=(2, 4, 8))
    model = ModelFile.in_memory(graph_of("m = GlobalAveragePool(x) y = Flatten(m)"), card)
    for runtime in ("openvino", "onnxruntime"):
        (found,) = Engine(model, Compute(1, runtime, "fp32")).run(np.full((1, 16, 16, 3), (83, 42, 21), np.uint8))
        assert found[0] == pytest.approx([10, 10, 10])


FORKING = """
import gc, os, signal, sys
import numpy as np
from facekit import Pipeline

faces = [np.full((16, 16, 3), level, np.uint8) for level in range(70)]
def use(pipeline):
    return pipeline.embedder.embed(faces[0][None]).sum() + pipeline.embedder.embed_all(faces).sum()
def make():
    return [Pipeline(sys.argv[1], threads=2, runtime=name, precision="fp32") for name in ("openvino", "onnxruntime")]

pipelines = make()
expected = [use(pipeline) for pipeline in pipelines]
# Closed sessions leave idle threads behind, for the next session to take.
[use(pipeline) for pipeline in make()]
gc.collect()
for work in (list, lambda: pipelines, make):
    if not (child := os.fork()):
        signal.alarm(20)
        found = [use(pipeline) for pipeline in work()]
        sys.exit(0 if np.allclose(found, expected[: len(found)], atol=1e-3) else 3)
    assert os.waitpid(child, 0)[1] == 0, work
assert np.allclose([use(pipeline) for pipeline in pipelines], expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_works_and_exits_cleanly(tiny):
    subprocess.run([sys.executable, "-c", FORKING, tiny], check=True, timeout=120)


def test_a_fast_spell_of_the_machine_flatters_no_job():
    now, calls = [0.0], itertools.count()

    def job(seconds):
        # The machine is twice as fast for just the first job's turn in the second round.
        now[0] += seconds / (2 if next(calls) in (4, 5) else 1)

    first, second = timing.median_milliseconds([lambda: job(3), lambda: job(2)], 0, 5, lambda: now[0])
    assert first / second == pytest.approx(1.5)
