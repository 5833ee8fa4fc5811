"""A natural language inference model, for telling whether two answers mean the same."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.load import choose_device
from metaprobe.errors import InputError, first_line

_BATCH = 32


def _entailment_label(labels: Mapping[Any, str]) -> int | None:
    return next((int(i) for i, label in labels.items() if label.lower().startswith("entail")), None)


def is_nli_model(name: Any) -> bool:
    """Whether this names a classifier with the label "entailment". If it names nothing, loading it will say why."""
    from transformers import PreTrainedConfig

    if not isinstance(name, str | Path) or Path(name).is_file():
        return False
    try:
        return _entailment_label(PreTrainedConfig.get_config_dict(name)[0].get("id2label") or {}) is not None
    except (OSError, ValueError):
        return False


class Entailment:
    """Call it on (premise, hypothesis) pairs. `tokens` counts what it has read."""

    def __init__(self, name: str, device: str | None = None) -> None:
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        try:
            if (label := _entailment_label(AutoConfig.from_pretrained(name).id2label)) is None:
                raise ValueError("none of its labels is 'entailment'")
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            self.module = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot use {name!r} as an NLI model: {first_line(error)}") from error
        self.module.to(choose_device(device)).eval()
        self.name, self.label = name, label
        self.tokens = 0

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        return list((self._logits(pairs).argmax(-1) == self.label).tolist())

    def supports(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """For each pair, whether entailment is likelier than contradiction. A "neutral" label is set aside."""
        logits, labels = self._logits(pairs), self.module.config.id2label
        logits[:, [int(i) for i, label in labels.items() if label.lower() == "neutral"]] = -torch.inf
        return list((logits.argmax(-1) == self.label).tolist())

    def _logits(self, pairs: Sequence[tuple[str, str]]) -> torch.Tensor:
        order = sorted(range(len(pairs)), key=lambda i: sum(map(len, pairs[i])))
        logits = torch.empty(len(pairs), self.module.config.num_labels)
        for start in range(0, len(order), _BATCH):
            rows = order[start : start + _BATCH]
            sides = ([pairs[i][side] for i in rows] for side in (0, 1))
            batch = self.tokenizer(*sides, padding=True, truncation=True, return_tensors="pt").to(self.module.device)
            self.tokens += int(batch["attention_mask"].sum())
            with torch.no_grad(), fastest_products(self.module):
                logits[rows] = self.module(**batch).logits.cpu()
        return logits
