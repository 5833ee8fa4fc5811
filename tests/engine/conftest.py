import pytest

from metaprobe.engine import schedule


@pytest.fixture
def computed(monkeypatch):
    """The number of rows in each batch that goes through a model."""
    real, sizes = schedule.run_batch, []
    monkeypatch.setattr(schedule, "run_batch", lambda runner: sizes.append(len(runner.rows)) or real(runner))
    return sizes
