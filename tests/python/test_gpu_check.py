"""Rehearses what runs on a GPU, with stubs, so that no time there goes to a fault in a script."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench import contestants, fusions, gpu, gpu_check, gpu_tables
from bench.gpu_check import Step
from bench.workloads import Workload

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU's scripts are for Linux")


def summary_of(report):
    lines = report.read_text().partition("== summary")[2].splitlines()[1:]
    return {line[:24].strip(): line[24:34].strip() for line in lines}


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def test_steps_go_on_after_a_failure_and_a_hang(tmp_path):
    report = tmp_path / "report.txt"
    steps = [
        Step("fails", 60, "echo before the failure >&2; exit 3"),
        Step("hangs", 1, 'echo before the hang; sleep 600 & echo $! >"$BUILD"/child; wait'),
        Step("reads the report", 60, f"grep -q 'before the hang' {report}"),
    ]
    assert not gpu_check.run(steps, tmp_path, report)
    assert list(summary_of(report).values()) == ["FAILED", "TIMED OUT", "passed"]
    assert "before the failure" in report.read_text()
    child, deadline = int((tmp_path / "child").read_text()), time.monotonic() + 30
    while is_running(child):
        assert time.monotonic() < deadline


def test_nothing_runs_without_a_build(tmp_path):
    steps = [Step("build", 60, "false", needed=True), Step("tests", 60, "true")]
    assert not gpu_check.run(steps, tmp_path, tmp_path / "report.txt")
    assert summary_of(tmp_path / "report.txt") == {"build": "FAILED", "tests": "not run"}


@pytest.mark.parametrize("name", gpu_check.LISTS)
def test_each_list_calls_what_exists(name, tmp_path):
    """The stubs note their arguments."""
    programs = "make nvcc nvidia-smi compute-sanitizer python tests/cuda/normkit_gpu_tests"
    for program in map(tmp_path.joinpath, programs.split()):
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text('#!/bin/sh\necho "$0 $*" >>"$BUILD"/calls\n')
        program.chmod(0o755)
    main = f"import sys; sys.executable = '{tmp_path}/python'; from bench.gpu_check import main"
    subprocess.run(
        [sys.executable, "-c", f"{main}; main()", name, tmp_path],
        cwd=ROOT,
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        check=True,
    )
    assert set(summary_of(tmp_path / f"{name}-report.txt").values()) == {"passed"}
    c_tests = "".join(path.read_text() for path in ROOT.glob("tests/c*/test_*.c"))
    for words in map(str.split, (tmp_path / "calls").read_text().splitlines()):
        assert all((ROOT / word).exists() for word in words if word.endswith(".py"))
        if any(word.endswith("gpu_tests") for word in words):
            assert words[-1] in c_tests
        if "bench.gpu" in words:
            gpu.parse(words[3:])


def test_the_sweep_has_every_tuning_number():
    header = (ROOT / "src/cuda/tuning.h").read_text()
    numbers = [line.split()[1][:-1] for line in header.splitlines() if "    int64_t " in line]
    assert numbers == list(gpu_tables.SWEEPS)
    assert all(f"NUMBER({name})" in (ROOT / "bench/gpu_tuning.c").read_text() for name in numbers)


@pytest.fixture
def stub_gpu(monkeypatch):
    """The tensors lie on the CPU, and PyTorch stands in for the library."""
    shapes = [Workload("rms", (4, 8)), Workload("batch", (4, 8, 2, 2), True, fusion="relu")]
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda _: 1)
    stubs = {
        "CUDAGraph": SimpleNamespace(replay=lambda: None),
        "graph": contextlib.nullcontext(),
        "Event": event,
        "get_device_properties": SimpleNamespace(total_memory=80e9),
        **dict.fromkeys(("get_device_name", "current_stream", "synchronize"), "a stub"),
    }
    for name, result in stubs.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result, **__: result)

    def normkit(case, **_):
        function = (
            fusions.pytorch_function(case)
            if case.workload.fusion
            else contestants.pytorch_function(case, case.dtype)
        )
        return contestants.Contestant(contestants.repeat(function), function)

    monkeypatch.setattr(gpu, "normkit", normkit)
    monkeypatch.setattr(gpu, "start_worker", lambda _: None)
    monkeypatch.setattr(gpu.Race, "library", None, raising=False)
    monkeypatch.setattr(gpu, "MOST_COPIES", 2)
    monkeypatch.setitem(gpu.TABLES, "rows", shapes)
    monkeypatch.setattr(gpu, "SWEEPS", {"least_spread": ((1, 2), shapes[:1])})


@pytest.mark.usefixtures("stub_gpu")
def test_the_benchmark_prints_its_tables(capsys):
    assert gpu.main(["library", "--tables", "rows", "--only", "f32"])
    assert gpu.main(["library", "--sweep"])
    output = capsys.readouterr().out
    assert "batch 4x8x2x2 nhwc relu f32 bwd" in output
    assert "rows, speedup over eager" in output
    assert "least_spread, speedup over 2" in output


@pytest.mark.usefixtures("stub_gpu")
def test_the_benchmark_goes_on_after_a_wrong_result(capsys, monkeypatch):
    right = gpu.normkit

    def wrong_for_rms(case, **_):
        own = right(case)
        factor = 2 if case.workload.norm == "rms" else 1
        return contestants.Contestant(own.run, lambda: [factor * t for t in own.results()])

    monkeypatch.setattr(gpu, "normkit", wrong_for_rms)
    assert not gpu.main(["library", "--tables", "rows", "--only", "f32"])
    output = capsys.readouterr().out
    assert "normkit gave a wrong result" in output
    assert "batch 4x8x2x2 nhwc relu f32 bwd" in output
