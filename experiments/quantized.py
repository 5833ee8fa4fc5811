"""The default audit in float32, int8 and NF4, on the same items, with the memory that each takes."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import print_table

import metaprobe as mp
from metaprobe.defaults import DEFAULT_MODEL

SCHEMES = {"float32": None, "int8": "int8", "NF4": "nf4"}
FINDINGS = ("auroc.probe", "auroc.baselines", "auroc.combined")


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


def weight_bytes(name: str, quantize: str | None) -> int:
    """Of every weight, code and scale. Tied weights count once."""
    from metaprobe.engine.packed import stored_tensors

    state = mp.load(name, device="cpu", quantize=quantize).module.state_dict()
    return sum({part.data_ptr(): part.nbytes for tensor in state.values() for part in stored_tensors(tensor)}.values())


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

    results = {label: mp.load_result(folder) for label, folder in folders.items()}
    print_table(results, {f"`{name}`": name for name in (*FINDINGS, *results["float32"].headline)})
    counts = [result.provenance["replies"] for result in results.values()]
    rows = {
        "right, wrong, refused": [", ".join(str(n.get(k, 0)) for k in ("right", "wrong", "refused")) for n in counts],
        "weights": [f"{weight_bytes(given.model, q) / 1e6:,.0f} MB" for q in SCHEMES.values()],
        "peak resident memory": [f"{peak / 1e6:,.0f} MB" for peak in peaks],
    }
    for label, cells in rows.items():
        print("|", label, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
