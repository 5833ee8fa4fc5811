"""Ordinary text: an SAE is trained and checked on it, and a latent for entities must be rare in it."""

from collections.abc import Sequence
from pathlib import Path

from metaprobe.data.readers.files import read_text
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.stats.splits import stable_seed

PASSAGE = 64  # tokens
FEWEST_PASSAGES = 16
_OPENINGS = (
    *("The history of", "In 1987,", "The village of", "She was born in", "Last week,", "Researchers at", "The river"),
    *("According to", "The film", "To make", "The company", "During the war,", "He looked", "The town lies"),
    *("One reason", "The team", "A new study", "The museum in", "When the", "The album", "My grandmother"),
    *("The district", "Officials said", "The road from", "Most people", "The novel", "Step 1:", "The island of"),
    *("After leaving", "The species", "Prices in", "The first"),
)


def read_corpus(source: str | Path | Sequence[str], encoding: str = "utf-8") -> list[str]:
    """The lines of a text file, or the given texts."""
    texts = read_text(Path(source).expanduser(), encoding).splitlines() if isinstance(source, str | Path) else source
    return [text.strip() for text in texts if text.strip()]


def passages(model: Model, texts: Sequence[str] | None, tokens: int, seed: int) -> list[str]:
    """About `tokens` of text, in distinct passages of a seeded order. With no `texts`, the model writes them."""
    count = max(tokens // PASSAGE, FEWEST_PASSAGES)
    if texts is None:
        openings = [_OPENINGS[i % len(_OPENINGS)] for i in range(count)]
        with model.stage("Writing ordinary text"):
            written = model.generate(openings, PASSAGE, temperature=1.0, seed=seed, stop_ids=[])
        # Decoded apart, a reply would lose its first space under SentencePiece.
        whole = [
            [*opening.ids, *reply.token_ids] for opening, reply in zip(model.encode(openings), written, strict=True)
        ]
        texts = model.tokenizer.batch_decode(whole, skip_special_tokens=True)
    lengths: dict[str, int] = {}
    total = 0
    for text in sorted(set(texts), key=lambda text: stable_seed(seed, text)):
        ids = model.tokenizer(text[: 20 * tokens], add_special_tokens=False, verbose=False).input_ids
        for start in range(0, len(ids) - 7, PASSAGE):  # under eight tokens is a heading or a remainder
            if total < count * PASSAGE:
                piece = ids[start : start + PASSAGE]
                total += lengths.setdefault(model.tokenizer.decode(piece), len(piece))
        if total >= count * PASSAGE:
            break
    if len(lengths) < FEWEST_PASSAGES:
        raise InputError(f"The corpus has {len(lengths)} passages of 8 tokens or more, and needs {FEWEST_PASSAGES}.")
    return list(lengths)
