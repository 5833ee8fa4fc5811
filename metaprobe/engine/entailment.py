"""A natural language inference model, for telling whether two answers mean the same."""

from collections.abc import Sequence

import torch

from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.load import choose_device
from metaprobe.errors import InputError, first_line

_BATCH = 32


class Entailment:
    """Call it on (premise, hypothesis) pairs. `tokens` counts what it has read."""

    def __init__(self, name: str, device: str | None = None) -> None:
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        try:
            labels = AutoConfig.from_pretrained(name).id2label
            entailing = [int(i) for i, label in labels.items() if label.lower().startswith("entail")]
            if not entailing:
                raise ValueError("none of its labels is 'entailment'")
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            self.module = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot use {name!r} as an NLI model: {first_line(error)}") from error
        self.module.to(choose_device(device)).eval()
        self.name, self.label = name, entailing[0]
        self.tokens = 0

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        order = sorted(range(len(pairs)), key=lambda i: sum(map(len, pairs[i])))
        entails: dict[int, bool] = {}
        for start in range(0, len(order), _BATCH):
            rows = order[start : start + _BATCH]
            sides = ([pairs[i][side] for i in rows] for side in (0, 1))
            batch = self.tokenizer(*sides, padding=True, truncation=True, return_tensors="pt").to(self.module.device)
            self.tokens += int(batch["attention_mask"].sum())
            with torch.no_grad(), fastest_products(self.module):
                entails.update(zip(rows, (self.module(**batch).logits.argmax(-1) == self.label).tolist(), strict=True))
        return [entails[i] for i in range(len(pairs))]
