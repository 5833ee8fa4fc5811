"""A trained model that the user brings."""

from pathlib import Path
from typing import Any

import metaprobe as mp
from metaprobe.engine.load import adapter_base
from metaprobe.store.runs import RESULTS
from metaprobe.training.learner import Learner
from metaprobe.training.options import require


def open_trained(study: mp.Study, source: Any) -> mp.Model:
    """Load an adapter, a whole model, the run that holds either, or an object. Its base must be the study's model."""
    if isinstance(source, Learner):
        source = source.model
    notes = []
    if isinstance(source, str | Path):
        if ((run := Path(source).expanduser()) / RESULTS).exists():
            source = next((run / name for name in ("adapter", "weights") if (run / name).is_dir()), None)
            if source is None:
                raise mp.InputError(f"The run in {run} holds no adapter and no weights.")
        source = str(source)
        if base := adapter_base(source, None):
            require("peft")
            if Path(base).resolve() != Path(study.model.name).resolve():
                notes.append(f"The adapter names {base} as its base, and --model is {study.model.name}.")
    model, trained = study.model, study.other(source)
    if (model.n_layers, model.width, len(model.tokenizer)) != (trained.n_layers, trained.width, len(trained.tokenizer)):
        sentences = [f"{trained.name} was not made from {model.name}.", *notes, "Give its base as --model."]
        raise mp.InputError(" ".join(sentences))
    study.warnings += notes
    return trained.with_thinking(model.thinking)
