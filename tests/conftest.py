import atexit
import compileall
import gc
import os
import sys
from collections import Counter

import pytest
from xdist.scheduler import LoadFileScheduling

# Threads only slow tensors this small, and their number changes the last bits of a float32 product. These are read as
# each library loads, here and in every process that a test starts.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# Where a test does ask for threads, idle ones would spin on the cores that the other workers need.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
# glibc would hand each freed array back to the system, and fault its pages in again for the next one.
os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**28))

# At the default threshold, searching torch's and transformers' million objects for cycles is a twentieth of a run.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# jsonschema does without this checker of web addresses, whose import builds parsers for three seconds.
sys.modules["rfc3987_syntax"] = None


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would leave for last the files of few tests, which are the slowest
    # Under PYTHONDONTWRITEBYTECODE, every worker and every process that a test starts would compile the package anew.
    compileall.compile_dir(config.rootpath / "metaprobe", quiet=2)


class _TrainingTogether(LoadFileScheduling):
    """The training tests go to one worker, so that the model that they share is taught once."""

    def _split_scope(self, nodeid):
        return "training" if nodeid.startswith("tests/training/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _TrainingTogether(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker ends on a long one while the others idle."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def lasting_objects_set_aside():
    """Trainers collect garbage before each stage, and would search all that earlier files imported or cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("METAPROBE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """For a library that a plugin loaded before the variables above were set."""
    import scipy.linalg  # noqa: F401 - a BLAS can be limited only once it is loaded
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


@pytest.fixture
def no_figures(monkeypatch):
    """Reports and exports get empty figures. Drawing them takes two to three seconds a run."""
    for drawing in ("page.to_svg", "export.to_bytes"):
        monkeypatch.setattr(f"metaprobe.report.{drawing}", lambda *_: b"")
