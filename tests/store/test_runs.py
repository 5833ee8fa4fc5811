import errno
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from metaprobe.errors import InputError
from metaprobe.store.artifacts import save_artifact
from metaprobe.store.runs import check_run_folder, claimed, new_run_folder, staged_run

FILES = ["items.parquet", "probe", "report.html", "results.json"]


def save(folder, text):
    with staged_run(folder, ["probe"]) as stage:
        for name in FILES:
            (stage / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_checking_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, tmp_path / "a" / "b", "c/d", ".", "e/../../" + tmp_path.name):
        check_run_folder(folder)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_the_run_would_write_is_refused_and_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    message = "already holds a run" if name == "results.json" else f"would overwrite .*{name}"
    with pytest.raises(InputError, match=message):
        check_run_folder(tmp_path, ["probe"])
    with pytest.raises(InputError, match=message):
        save(tmp_path, "new")
    assert contents(tmp_path) == {name: "mine"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("file", "not a folder"), ("file/run", "not a folder"), ("link", "not a folder"), ("x" * 300, "Cannot write")],
    ids=["file", "under a file", "broken link", "long name"],
)
def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=message):
        check_run_folder(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_default_folders_differ_within_a_second(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "20260102-030405")
    folders = {new_run_folder("audit") for _ in range(5)}
    assert len(folders) > 1
    assert all(re.fullmatch(r"runs/audit-20260102-030405-\w+", folder.as_posix()) for folder in folders)
    assert list(tmp_path.iterdir()) == []


# Dies with no clean-up, as under SIGKILL, before the nth move or (n = -1) in the middle of writing.
KILLED = f"""
import os, pathlib, sys
from metaprobe.store.runs import staged_run
left, rename = int(sys.argv[2]), pathlib.Path.rename
def move(source, target):
    global left
    left -= 1
    return rename(source, target) if left >= 0 else os._exit(9)
pathlib.Path.rename = move
with staged_run(pathlib.Path(sys.argv[1])) as stage:
    for name in {[*FILES, "extra"]}:
        (stage / name).write_text("killed")
        if left < 0:
            os._exit(9)
"""


@pytest.mark.parametrize("moves", [-1, 0, 2, 4])
def test_a_killed_save_is_not_a_run_and_does_not_block_the_next(tmp_path, moves):
    (tmp_path / "notes.txt").write_text("mine")
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(moves)], cwd=Path(__file__).parents[2])
    assert killed.returncode == 9
    assert not (tmp_path / "results.json").exists()
    save(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys(FILES, "new") | {"notes.txt": "mine"}


def test_of_several_saves_at_once_one_wins_whole(tmp_path):
    start = Barrier(3)

    def attempt(text):
        start.wait()
        try:
            save(tmp_path / "run", text)
        except InputError:
            return None
        return text

    with ThreadPoolExecutor(3) as pool:
        (winner,) = filter(None, pool.map(attempt, "abc"))
    assert contents(tmp_path / "run") == dict.fromkeys(FILES, winner)


def test_a_file_put_in_place_of_what_a_killed_save_left_is_kept(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, "4"], cwd=Path(__file__).parents[2])
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite .*report\.html"):
        save(tmp_path, "new")
    assert (tmp_path / "report.html").read_text() == "mine"


def test_the_users_hidden_files_are_kept(tmp_path):
    names = [".saving/draft", ".saving/.moving.json", ".saving.lock", ".metaprobe-mine/draft", ".tmp-mine/draft"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    save(tmp_path, "new")
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)


HOLDING = """
import sys
from metaprobe.store.runs import claimed
with claimed(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_claim_keeps_others_out_until_its_process_is_killed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    command = [sys.executable, "-c", HOLDING, tmp_path / "run"]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        for same in ("run", "link/run", "run"):
            with pytest.raises(InputError, match="Another run is using"):
                save(tmp_path / same, "new")
        holder.kill()
    save(tmp_path / "run", "new")
    assert contents(tmp_path / "run") == dict.fromkeys(FILES, "new")


def test_a_failed_run_removes_only_the_folders_that_it_made(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in ("mine", "mine/a/b"):
        with pytest.raises(FileNotFoundError), claimed(tmp_path / name):  # its own error is not put down to the folder
            (tmp_path / "absent").read_text()
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_an_artifact_is_saved_with_what_goes_beside_it_or_not_at_all(tmp_path):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match="No space left"):
        save_artifact(tmp_path, "probe", {}, full)
    save_artifact(tmp_path, "probe", {}, lambda folder: save_artifact(folder, "direction", {}))
    assert sorted(os.listdir(tmp_path)) == [
        "direction.json",
        "direction.safetensors",
        "probe.json",
        "probe.safetensors",
    ]
