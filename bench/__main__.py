"""Times normkit beside PyTorch, oneDNN and a streaming pass, interleaved in one run."""

import argparse
import ctypes
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

import normkit.torch
from normkit._bench import keep_freed_memory

from . import (
    accuracy,
    baseline,
    chart,
    cliffs,
    contestants,
    cores,
    fusions,
    kernels,
    native,
    small,
    timing,
)
from .workloads import DTYPES, FORMULAS, FUSIONS, SUITES, SWEEPS, USUAL_DTYPES, Case, cases


@contextmanager
def holding(x: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
    """Inputs take turns in one buffer, since where a buffer lies changes the time."""
    x.copy_(values)
    yield


def compare_off_centre(library: ctypes.CDLL, pattern: str, rounds: int) -> None:
    print(f"{'normkit, time over centred input':38}{'after ReLU':>11}{'pixels':>11}")
    for case in cases(SUITES["channels"], pattern):
        inputs = {
            "centred": case.x.clone(),
            "ReLU": case.x.relu(),
            "pixels": torch.randint_like(case.x, 256),
        }
        runs = {}
        scopes = {name: partial(holding, case.x, values) for name, values in inputs.items()}
        for name, scope in scopes.items():
            with scope():
                runs[name] = contestants.normkit(case, library).run
        seconds = timing.race(runs, rounds, scopes)
        ratios = "".join(
            f"{seconds[name] / seconds['centred']:11.2f}" for name in ("ReLU", "pixels")
        )
        print(f"{case!s:38}{ratios}", flush=True)


def compare_fusions(
    chosen: Iterator[Case], library: ctypes.CDLL, old: ctypes.CDLL | None, rounds: int
) -> None:
    columns = ["normkit", *["baseline"] * bool(old), *fusions.PEERS]
    names = "".join(f"{name:>11}" for name in columns)
    print(f"{'fusions, microseconds':48}{names}{'speedups':>14}{baseline.HEADING if old else ''}")
    times = {}
    speedups: dict[str, list[list[float]]] = {}
    for case in chosen:
        torch.compiler.reset()
        field = fusions.make_field(case, partial(contestants.normkit, library=library))
        if old:
            field["baseline"] = contestants.normkit(case, old)
        note = fusions.check(case, field)
        seconds = timing.race({name: each.run for name, each in field.items()}, rounds)
        times[str(case)] = seconds
        ratios = [seconds[peer] / seconds["normkit"] for peer in fusions.PEERS]
        speedups.setdefault(case.workload.fusion, []).append(ratios)
        cells = "".join(f"{seconds[name] * 1e6:11.2f}" for name in columns)
        cells += f"{ratios[0]:7.2f}{ratios[1]:7.2f}{baseline.cell(seconds)}"
        print(f"{case!s:48}{cells}  {note}".rstrip(), flush=True)
    for fusion, rows in speedups.items():
        by_peer = zip(fusions.PEERS, zip(*rows, strict=True), strict=True)
        means = (f"{statistics.geometric_mean(ratios):.2f} over {peer}" for peer, ratios in by_peer)
        print(f"{fusion}: {', '.join(means)} (geometric means)")
    baseline.summarize(times)


def compare_under_enable(pattern: str, rounds: int) -> None:
    print(f"{'through PyTorch, microseconds':38}{'its own':>11}{'enable()':>11}{'speedup':>9}")
    for case in cases(SUITES["rows"] + SUITES["channels"], pattern):
        if case.backward:
            continue
        run = contestants.pytorch(case).run
        seconds = timing.race(
            {"own": run, "enabled": run}, rounds, {"enabled": normkit.torch.enable}
        )
        own, enabled = seconds["own"] * 1e6, seconds["enabled"] * 1e6
        print(f"{case!s:38}{own:11.2f}{enabled:11.2f}{own / enabled:9.2f}", flush=True)


def compare_quickly(library: ctypes.CDLL, old: ctypes.CDLL, options: argparse.Namespace) -> None:
    for table in options.tables:
        print()
        if table == "small":
            small.compare(library, old, options.only, options.rounds)
        else:
            workloads = {**SUITES, **SWEEPS, "fusions": FUSIONS}[table]
            chosen = cases(workloads, options.only, options.dtypes)
            baseline.compare(table, chosen, library, old, options.rounds)


def parse_options() -> argparse.Namespace:
    usual = [*SUITES, "small", "fusions", "formulas", "off-centre", "enable", "accuracy"]
    quick = [*SUITES, "small", "fusions", *SWEEPS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("library", help="the built libnormkit_bench.so")
    parser.add_argument("--baseline", metavar="MODULE", help="set by `make bench BASELINE=COMMIT`")
    parser.add_argument(
        "--quick", action="store_true", help="only against the baseline; adds the sweeps"
    )
    parser.add_argument(
        "--tables", nargs="+", choices=[*usual, *SWEEPS, "cores", "cliffs", "extents"]
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=USUAL_DTYPES)
    parser.add_argument("--more-peers", nargs="+", choices=("ONNX-RT", "compiled"), default=[])
    parser.add_argument("--chart", metavar="FILE", help="where to draw the rows and channels")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    options.tables = options.tables or (quick if options.quick else usual)
    if options.quick and not options.baseline:
        parser.error("--quick needs a baseline: make bench BASELINE=COMMIT ARGS=--quick")
    if options.quick and (options.chart or options.more_peers or set(options.tables) - set(quick)):
        parser.error(f"--quick has no peers and no chart, and its tables are {', '.join(quick)}")
    return options


def main() -> None:
    options = parse_options()
    keep_freed_memory()
    library = native.load(options.library)
    old = native.load(options.baseline) if options.baseline else None
    torch.set_num_threads(options.threads)
    isa = library.normkit_isa().decode()
    print(f"normkit on {isa}, {options.threads} threads; PyTorch {torch.__version__}")
    if old and options.quick:
        compare_quickly(library, old, options)
        return
    peers = [*kernels.USUAL_PEERS, *options.more_peers]
    if hasattr(library, "bench_onednn"):
        print(f"oneDNN {library.bench_onednn_version().decode()}")
    else:
        peers.remove("oneDNN")
        print("oneDNN 3 was not found and is skipped; `make bench ONEDNN=<its prefix>` adds it")

    headline = []
    for table in options.tables:
        print()
        if table == "off-centre":
            compare_off_centre(library, options.only, options.rounds)
        elif table == "fusions":
            compare_fusions(cases(FUSIONS, options.only), library, old, options.rounds)
        elif table == "formulas":
            compare_fusions(cases(FORMULAS, options.only), library, None, options.rounds)
        elif table == "small":
            small.compare(library, old, options.only, options.rounds)
        elif table == "enable":
            compare_under_enable(options.only, options.rounds)
        elif table == "cores":
            workloads = [workload for suite in SUITES.values() for workload in suite]
            cores.compare(options.library, cases(workloads, options.only, options.dtypes))
        elif table in ("cliffs", "extents"):
            pairs = cliffs.KNOWN if table == "cliffs" else cliffs.extents()
            cliffs.compare(pairs, options.only, options.rounds)
        elif table == "accuracy":
            accuracy.compare(library, peers)
        else:
            kernels.print_heading(table, old, peers)
            chosen = cases((SUITES | SWEEPS)[table], options.only, options.dtypes)
            results = [
                kernels.measure(case, library, old, peers, options.rounds) for case in chosen
            ]
            kernels.summarize(results)
            headline += results if table in ("rows", "channels") else []
    if headline:
        print("\nrows and channels together")
        kernels.summarize(headline)
    if options.chart:
        chart.draw(headline, f"normkit on {options.threads} threads, {isa}", options.chart)


if __name__ == "__main__":
    main()
