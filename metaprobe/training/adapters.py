"""A trained model that the user brings."""

from pathlib import Path
from typing import Any

from metaprobe.engine.load import adapter_base
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.store.runs import RESULTS
from metaprobe.studies.context import Study
from metaprobe.training.learner import Learner, require


def open_trained(request: Study, source: Any) -> tuple[Model, list[str]]:
    """From an adapter, a whole model, the run that holds either, or a loaded object. Also any warning about it."""
    if isinstance(source, Learner):
        source = source.model
    notes = []
    if isinstance(source, str | Path):
        if ((run := Path(source).expanduser()) / RESULTS).exists():
            source = next((run / name for name in ("adapter", "weights") if (run / name).is_dir()), None)
            if source is None:
                raise InputError(f"The run in {run} holds no adapter and no weights.")
        source = str(source)
        if base := adapter_base(source, None):
            require("peft")
            if Path(base).resolve() != Path(request.model.name).resolve():
                notes.append(f"The adapter names {base} as its base, and --model is {request.model.name}.")
    model, trained = request.model, request.other(source)
    if (model.n_layers, model.width, len(model.tokenizer)) != (trained.n_layers, trained.width, len(trained.tokenizer)):
        raise InputError(
            " ".join([f"{trained.name} was not made from {model.name}.", *notes, "Give its base as --model."])
        )
    return trained.with_thinking(model.thinking), notes
