"""Builds for this machine's GPU, and runs one of three lists of steps on it.

Time on a GPU is scarce. So each step has a time limit, the most telling come first, a failure stops
no later step, and the report is written as they go.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

PYTHON = shlex.quote(sys.executable)
TESTS = '"$BUILD"/tests/cuda/normkit_gpu_tests'
BENCH = f'{PYTHON} -m bench.gpu "$BUILD"/bench/libnormkit_bench.so'
# Without the first command, a PyTorch that cannot use the GPU would skip every test, and pass.
PYTEST = f"{PYTHON} -c 'import torch; torch.cuda.init()' && {PYTHON} -m pytest -q --tb=short"
PYTORCH_TESTS = ("torch_cuda", "torch_modules", "fusions", "apex", "models", "sync_batch_norm")


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: str
    #: Whether the later steps make no sense without it.
    needed: bool = False


def pytest_on(*names: str) -> str:
    return " ".join([PYTEST, *(f"tests/python/test_{name}.py" for name in names)])


def sanitize(tool: str) -> Step:
    command = f"compute-sanitizer --tool {tool} --error-exitcode 1 {TESTS} --quick $tests"
    each = "each_option_in each_fusion_in each_formula_in dropout_in several_tiles"
    return Step(tool, 60, f"for tests in {each}; do {command} || exit; done")


MACHINE = Step(
    "machine",
    20,
    "git describe --always --dirty; uname -sm; nvcc --version | tail -n 2; "
    "nvidia-smi --query-gpu=name,compute_cap,driver_version,memory.total --format=csv",
)
BUILD = Step("build", 900, 'make gpu-build GPU_BUILD="$BUILD" PYTHON=' + PYTHON, needed=True)
LISTS = {
    "check": [
        Step("C tests", 90, f"{TESTS} --quick --skip slow_"),
        Step("speed", 60, f"{BENCH} --tables short"),
        Step("PyTorch tests", 150, f"{pytest_on(*PYTORCH_TESTS)} -k 'cuda or real'"),
        Step("past 2^31 elements", 50, f"{TESTS} slow_tensor"),
    ],
    "sweep": [Step("sweep", 360, f"{BENCH} --sweep")],
    "slow": [
        Step("beside torch.compile", 260, f"{BENCH} --compile --jobs {os.cpu_count()}"),
        *map(sanitize, ("memcheck", "racecheck", "synccheck", "initcheck")),
    ],
}


def run_step(step: Step, environment: dict[str, str], say: Callable[[str], None]) -> str:
    """Returns how it ended. Nothing that it started outlives it."""
    with subprocess.Popen(
        step.command,
        shell=True,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        reader = threading.Thread(target=lambda: list(map(say, process.stdout or ())))
        reader.start()
        try:
            return "FAILED" if process.wait(step.seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()


def run(steps: Sequence[Step], build: Path, path: Path) -> bool:
    environment = os.environ | {
        "BUILD": str(build),
        "PYTHONPATH": str(build / "package"),
        "PYTHONUNBUFFERED": "1",
    }
    outcomes = {step.name: ("not run", 0.0) for step in steps}
    with path.open("w") as report:

        def say(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, end="", file=stream, flush=True)

        for step in steps:
            say(f"\n== {step.name}\n")
            start = time.monotonic()
            outcome = run_step(step, environment, say)
            outcomes[step.name] = outcome, time.monotonic() - start
            if step.needed and outcome != "passed":
                break
        say(f"\n== summary; the whole report is {path}\n")
        for name, (outcome, seconds) in outcomes.items():
            say(f"{name:24}{outcome:10}{seconds:5.0f} s\n")
    return all(outcome == "passed" for outcome, _ in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("list", choices=LISTS)
    parser.add_argument("build", type=Path, help="the folder for the build and the report")
    options = parser.parse_args()
    options.build.mkdir(parents=True, exist_ok=True)
    steps = [MACHINE, BUILD, *LISTS[options.list]]
    sys.exit(not run(steps, options.build.resolve(), options.build / f"{options.list}-report.txt"))


if __name__ == "__main__":
    main()
