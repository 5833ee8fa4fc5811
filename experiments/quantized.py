"""The default audit in float32, int8 and NF4, on the same items, with the memory that each takes."""

import argparse
import os
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

import psutil
from common import print_table

import metaprobe as mp
from metaprobe.defaults import DEFAULT_MODEL

SCHEMES = {"float32": None, "int8": "int8", "NF4": "nf4"}
FINDINGS = ("auroc.probe", "used_by_model", "beats_random")


def audit(folder: Path, flags: list[str]) -> int:
    """Run the command with an empty cache, unless that was done before. Returns its peak resident bytes."""
    note = folder.with_suffix(".peak")
    if not note.exists():
        command = [sys.executable, "-m", "metaprobe", "audit", *flags, "--out", str(folder)]
        with tempfile.TemporaryDirectory() as cache:
            child = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"METAPROBE_CACHE": cache})
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"The audit for {folder} failed.")
        note.write_text(str(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)))
    return int(note.read_text())


def loaded(name: str, quantize: str | None) -> tuple[int, int]:
    """The bytes of every weight, code and scale, with tied weights once; and those resident after a short reply."""
    from metaprobe.engine.packed import stored_tensors

    model = mp.load(name, device="cpu", quantize=quantize)
    model.generate(["The capital of France is"], 4)
    parts = [part for tensor in model.module.state_dict().values() for part in stored_tensors(tensor)]
    return sum({part.data_ptr(): part.nbytes for part in parts}.values()), psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", default="300")
    parser.add_argument("--runs", type=Path, default="runs", help="Runs are saved here, and finished ones reused.")
    given = parser.parse_args()
    shared = ["--model", given.model, "--limit", given.limit, "--device", "cpu"]
    folders = {label: given.runs / f"quantized-{label.lower()}-{given.limit}" for label in SCHEMES}
    # Before this process loads anything large: a child's peak starts from its parent's size.
    peaks = [audit(folders[label], shared + (["--quantize", q] if q else [])) for label, q in SCHEMES.items()]

    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)  # or glibc keeps the memory of the matrices that were unpacked
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sizes = [pool.apply(loaded, (given.model, quantize)) for quantize in SCHEMES.values()]

    results = {label: mp.load_result(folder) for label, folder in folders.items()}
    print_table(results, {f"`{name}`": name for name in FINDINGS})
    counts = [result.provenance["replies"] for result in results.values()]
    rows = {
        "right, wrong, refused": [", ".join(str(n.get(k, 0)) for k in ("right", "wrong", "refused")) for n in counts],
        "weights": [f"{weights / 1e6:,.0f} MB" for weights, _ in sizes],
        "resident once loaded": [f"{resident / 1e6:,.0f} MB" for _, resident in sizes],
        "peak resident in the audit": [f"{peak / 1e6:,.0f} MB" for peak in peaks],
    }
    for label, cells in rows.items():
        print("|", label, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
