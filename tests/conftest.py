import gc
import os
from collections import Counter

import pytest

# Threads only slow tensors this small, and their number changes the last bits of a float32 product. These are read as
# each library loads, here and in every process that a test starts.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

# At the default threshold, searching torch's and transformers' million objects for cycles is a twentieth of a run.
gc.set_threshold(100_000)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would leave for last the files of few tests, which are the slowest


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker ends on a long one while the others idle."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def pytest_collection_finish():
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
