"""A killed and restarted audit, and one over two processes, give what an undisturbed one does.

They match exactly because every process here has one thread. With another number, they match to `ROUNDING`.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.engine import batching, cluster, schedule
from tests import planted, tiny
from tests.engine.command import BUDGET

ROOT = Path(__file__).parents[2]
ROUNDING = 1e-3  # as docs/engine.md states
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def audit(arguments, cache, out):
    """Runs the command in this process, and returns the size of each batch that it computed."""
    real, sizes = schedule.run_batch, []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setenv("METAPROBE_CACHE", str(cache))
        patch.setitem(batching.BUDGETS, "cpu", BUDGET)
        patch.setattr("metaprobe.report.page.to_svg", lambda figure: b"")
        patch.setattr(schedule, "run_batch", lambda runner: sizes.append(len(runner.rows)) or real(runner))
        main([*arguments, "--out", str(out)])
    return sizes


def launch(launcher, arguments, folder, **variables):
    command = [sys.executable, *launcher, "-m", "tests.engine.command", *arguments, "--out", str(folder / "run")]
    variables |= {"LOG": str(folder / "log"), **ONE_THREAD}
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


def logged(folder, rank):
    return [int(line) for line in (folder / f"log.{rank}").read_text().split()]


def findings(run):
    return json.loads((run / "results.json").read_text())["findings"]


def assert_same_run(run, expected):
    assert findings(run) == findings(expected)
    pd.testing.assert_frame_equal(*(pd.read_parquet(r / "items.parquet") for r in (run, expected)), check_exact=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    model, data = planted.plant(n=100).save(folder)
    arguments = ["audit", "--model", model, "--data", data, "--device", "cpu", "--demonstrations", "none"]
    arguments += ["--n-items", "6", "--doses", "0.25"]
    sizes = audit(arguments, folder / "cache", folder / "run")
    found = findings(folder / "run")
    assert all(found[name]["value"] for name in ("auroc.probe", "used_by_model", "beats_random"))
    return SimpleNamespace(arguments=arguments, run=folder / "run", sizes=sizes)


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_finished_batches(plain, tmp_path, cache_folder):
    half = len(plain.sizes) // 2
    killed = launch([], plain.arguments, tmp_path, DIE_AT=str(half))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert logged(tmp_path, 0) == plain.sizes[:half]
    assert audit(plain.arguments, cache_folder, tmp_path / "run") == plain.sizes[half - 1 :]
    assert_same_run(tmp_path / "run", plain.run)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_split_the_batches_and_write_one_run(plain, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = launch(torchrun, plain.arguments, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    first, second = logged(tmp_path, 0), logged(tmp_path, 1)
    assert sorted(first + second) == sorted(plain.sizes)
    assert len(second) > len(plain.sizes) / 4
    assert done.stdout.count("Report:") == 1
    assert_same_run(tmp_path / "run", plain.run)


@pytest.mark.slow
def test_another_number_of_threads_and_no_cache_change_a_run_only_by_rounding(plain, tmp_path):
    with threadpool_limits(2, user_api="blas"):
        torch.set_num_threads(2)
        try:
            audit([*plain.arguments, "--no-cache"], tmp_path / "unused", tmp_path / "run")
        finally:
            torch.set_num_threads(1)
    assert not (tmp_path / "unused").exists()
    expected = {name: pytest.approx(found, abs=ROUNDING) for name, found in findings(plain.run).items()}
    assert findings(tmp_path / "run") == expected
    items = (pd.read_parquet(run / "items.parquet") for run in (tmp_path / "run", plain.run))
    pd.testing.assert_frame_equal(*items, rtol=0, atol=ROUNDING)


def test_processes_with_different_weights_or_prompts_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    sent = []

    def broadcast(data, source):
        """The other process says only what this one said in its first call."""
        if source == 0:
            sent.append(data)
        return data if source == 0 or data in sent[:2] else sent[0]

    def capture(prompt, seed):
        return mp.load(tiny.build(seed=seed), tiny.tokenizer(), distributed=True).capture([prompt])

    monkeypatch.setattr(cluster, "broadcast", broadcast)
    assert capture("abc", 0).equal(capture("abc", 0))
    for other in (("abd", 0), ("abc", 1)):
        with pytest.raises(mp.InputError, match="different models, data or options"):
            capture(*other)


def test_a_world_size_with_no_launcher_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(mp.InputError, match="WORLD_SIZE is 2"):
        mp.load(tiny.build(), tiny.tokenizer(), distributed=True).capture(["abc"])
