"""`python -m normkit` reports the build, and its benchmark is a fair race."""

import re
import sys

import numpy as np
import pytest
import torch

import normkit
from normkit import _bench
from normkit.__main__ import main
from normkit.torch import call_counts

SMALL_CASES = [case._replace(shape=(2, 64, 3, 5)[: len(case.shape)]) for case in _bench.CASES[1:]]


def test_prints_the_version_and_back_ends(capsys):
    main([])
    version, cpu, cuda = capsys.readouterr().out.splitlines()
    assert version == f"normkit {normkit.__version__}"
    assert normkit.info()["isa"] in cpu
    assert re.fullmatch("CUDA: (available|unavailable: .*(without CUDA|GPU).*)", cuda)


@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_numpy_does_the_same_work(case):
    [(theirs, ours)] = _bench.numpy_races(case).values()
    np.testing.assert_allclose(ours.call(), theirs.call(), atol=2e-6, strict=True)


@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_only_our_side_of_a_pytorch_race_reaches_normkit(case):
    for column, race in _bench.pytorch_races(case).items():
        for contestant, calls in zip(race, (0, 2 if "bwd" in column else 1), strict=True):
            before = sum(call_counts().values())
            with contestant.scope():
                contestant.call()
            assert sum(call_counts().values()) - before == calls


def test_the_figure_is_a_ratio_of_interleaved_medians(monkeypatch):
    log = []  # of each call's seconds, on a clock that only calls advance
    monkeypatch.setattr(_bench, "perf_counter", lambda: sum(log))
    theirs, ours = iter([9, 6, 9, 600, 9, 5]), iter([7, 1, 7, 2, 7, 3])
    calls = [lambda: log.append(next(theirs)), lambda: log.append(next(ours))]
    assert _bench.speedup(*map(_bench.Contestant, calls)) == 6 / 2
    assert log[:6] == [9, 6, 7, 1, 9, 600]


@pytest.mark.parametrize(("peer", "columns"), [(torch, 4), (np, 1)], ids=["torch", "numpy"])
def test_the_table_has_every_case(peer, columns, monkeypatch, capsys):
    if peer is np:
        monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(_bench, "CASES", SMALL_CASES)
    monkeypatch.setattr(_bench, "speedup", lambda theirs, ours: 1.5)
    monkeypatch.setattr(_bench, "keep_freed_memory", lambda: None)  # it would outlast the test
    main(["bench"])
    report = capsys.readouterr().out
    assert peer.__version__ in report
    assert report.count(" 1.50x") == columns * len(SMALL_CASES) + 1
