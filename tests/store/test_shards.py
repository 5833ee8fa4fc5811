import os
import shutil

import pytest
import torch

from metaprobe.cli import main
from metaprobe.store import shards
from metaprobe.store.cache import batch_folder, cache_folder
from metaprobe.store.shards import ShardError, read_shard, write_shard

TENSORS = {"layer.0": torch.tensor([[1e5, -3e38, 1e-30]]), "counts": torch.tensor([[1, 0]])}


def same(found):
    return found.keys() == TENSORS.keys() and all(
        found[name].dtype == t.dtype and torch.equal(found[name], t) for name, t in TENSORS.items()
    )


@pytest.fixture
def path(tmp_path):
    write_shard(tmp_path / "a.safetensors", TENSORS)
    return tmp_path / "a.safetensors"


def test_values_come_back_exactly(path):
    assert same(read_shard(path))
    assert list(read_shard(path, ["counts"])) == ["counts"]


def test_no_changed_byte_is_read_as_data(path):
    whole, refused = path.read_bytes(), 0
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        try:
            assert same(read_shard(path))
        except ShardError:
            refused += 1
    assert refused > 0.95 * len(whole)


def test_a_shard_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i])
        with pytest.raises(ShardError, match="damaged"):
            read_shard(path)


def test_a_shard_under_another_name_or_of_another_format_is_refused(path, monkeypatch):
    with pytest.raises(ShardError, match="damaged"):
        read_shard(path.rename(path.with_name("b.safetensors")))
    with monkeypatch.context() as patch:
        patch.setattr(shards, "FORMAT", "2")
        write_shard(path, TENSORS)
    with pytest.raises(ShardError, match="newer metaprobe"):
        read_shard(path)


def test_a_shard_is_as_readable_as_any_new_file(path):
    """Or two people could not share a cache."""
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_where_the_cache_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("METAPROBE_CACHE")
    assert cache_folder() == tmp_path / "xdg/metaprobe"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/metaprobe"


def test_the_cache_command_sizes_and_clears_our_files_only(cache_folder, capsys):
    def says(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", *flags])
        return capsys.readouterr().out.strip()

    assert says() == f"{cache_folder}: 0 batches, 0.0 MB"
    for name in "01":
        write_shard(batch_folder() / f"{name * 32}.safetensors", {"x": torch.zeros(250_000)})
    shutil.copy(batch_folder() / f"{'0' * 32}.safetensors", batch_folder() / f".tmp-{'a' * 32}.safetensors")  # a kill's
    for name in ("notes.txt", "model.safetensors"):
        (batch_folder() / name).write_text("mine")
    assert says() == f"{cache_folder}: 3 batches, 3.0 MB"
    assert says("--clear") == f"{cache_folder}: deleted 3 batches, 3.0 MB"
    assert sorted(os.listdir(batch_folder())) == ["model.safetensors", "notes.txt"]
