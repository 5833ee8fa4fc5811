"""Record a release in `tests/release/VERSION`: its interface, files in each stored format, and what those give.

    mkdir EXPORT && git archive COMMIT | tar -x -C EXPORT
    PYTHONPATH="$(realpath EXPORT):$PWD" python -P -m tests.release.freeze EXPORT

A release that is already recorded is refused: its record must never follow later code.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import metaprobe as mp
from metaprobe.training.learner import Learner
from metaprobe.training.options import Recipe
from tests import planted, planted_sae
from tests.release import interface, programs
from tests.release.programs import DATA, ENTITIES, MODEL
from tests.scripted import scripted


def write_inputs():
    """The model is stored too, so that the record does not depend on later changes to `tests/planted.py`."""
    subject = planted.plant(n=200)
    subject.save(".")
    planted_sae.entities(subject).to_csv(ENTITIES, index=False)


def write_runs(model, results):
    for name in ("audit", "score", "compare"):
        results[name].save(name)
    mp.answer(model, mp.read_task(DATA, limit=12), demonstrations=[]).save("answers")
    mp.study("correction", scripted(lambda chat: "7 + 1 = 8"), limit=4, out="study")
    mp.scorecard(["study"], out="scorecard")
    results["monitor"].artifacts["monitor"].save("monitor")


def write_cached(model):
    """A capture, an SAE and an adapter, and in the cache a shard of each kind."""
    cached, prompts = mp.load(MODEL, device="cpu", progress=False), programs.prompts()
    model.capture(prompts[:3], layers=[0, 1], at="subject", batch_size=2, out="capture")
    small = {"layers": planted.LAYER, "sae_latents": 16, "sae_k": 4, "sae_steps": 100, "corpus": planted_sae.CORPUS}
    mp.features(cached, ENTITIES, demonstrations=[], **small, **programs.STEERING, out="features")
    for path in Path("cache/batches").iterdir():
        if b"W_enc" not in path.read_bytes():  # the study's batches would double the size of the record
            path.unlink()
    with cached.stage("Freezing"):
        cached.capture(prompts[:2], layers=[1])
        cached.generate(prompts[:2])
        cached.logits(prompts[:1])
    lessons = [(prompt, model.tokenizer.encode("red", add_special_tokens=False)) for prompt in prompts]
    Learner.of(cached, Recipe(0.02, 4, False, 1, False, 0)).imitate("Freezing", lessons, 2).save("adapter")


def make_portable(folder):
    """Drop the pages, which are redrawn from the runs, and have the adapter name its base by a relative path."""
    for path in [*folder.rglob("report.html"), folder / "adapter" / "README.md"]:
        path.unlink()
    config = folder / "adapter" / "adapter_config.json"
    config.write_text(config.read_text().replace(f"{folder}/", ""))
    local = [str(path).encode() for path in (folder, Path(mp.__file__).parents[1], Path(sys.prefix))]
    for path in filter(Path.is_file, folder.rglob("*")):
        if any(own in path.read_bytes() for own in local):
            sys.exit(f"{path} names a folder of this machine.")


def write_json(path, entries):
    """One entry a line."""
    lines = (f"{json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze(export):
    if Path(mp.__file__).resolve() != export.resolve() / "metaprobe" / "__init__.py":
        sys.exit(f"metaprobe was imported from {mp.__file__}. Put {export} first on PYTHONPATH.")
    target = Path(__file__).resolve().parent / mp.__version__
    if target.exists():
        sys.exit(f"Release {mp.__version__} is already recorded in {target}.")
    described = {"names": interface.names(), "commands": interface.commands(), "checks": interface.checks()}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        stored = Path.cwd()
        os.environ["METAPROBE_CACHE"] = str(stored / "cache")
        write_inputs()
        model = programs.load_model()
        results = programs.run_studies(model)
        described["findings"] = {name: list(result.findings) for name, result in results.items()}
        write_runs(model, results)
        write_cached(model)
        make_portable(stored)
        described["readings"] = {read.__name__: read(model) for read in programs.READINGS}
        shutil.make_archive(str(target / "stored"), "zip", stored)
    for name, entries in described.items():
        write_json(target / f"{name}.json", entries)


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
