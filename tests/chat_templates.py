"""The chat templates that trl ships, on a byte-level tokenizer, and the table of what metaprobe makes of them."""

import re
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import metaprobe as mp
from tests import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
VOCABULARY = 400
_TAG = re.compile(r"<[|｜/]?[\w▁|｜]+>|\[/?[A-Z_]+\]")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, special=True):
    """Each tag in the template's source is a token, as it is in the tokenizers that go with these templates."""
    made = tiny.tokenizer(source(name))
    made.add_tokens(sorted(set(_TAG.findall(source(name))) - {"<s>", "</s>"}), special_tokens=special)
    return made


@cache
def module():
    return tiny.build(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=8192)


def load(name, **options):
    return mp.load(module(), tokenizer(name), **options)


def _code(text):
    return "`" + text.replace("\n", "\\n").replace("|", "\\|") + "`"


@cache
def row(name):
    """What metaprobe makes of a template: the cells of its row in docs/templates.md."""
    template = load(name).template
    form = template.own_reasoning
    reasons = "yes, opened by the prompt" if template.opened else {True: "yes", False: "no"}.get(template.reasons)
    return (
        _code(f"{form.opening.strip()}…{form.closing.strip()}") if form else "none",
        reasons or "tried",
        _code(template.switch) if template.switch else "none",
        ", ".join(map(_code, template.tokens.names(template.turn_ends))),
    )


def table():
    """In Markdown. Templates with the same cells share a row, and a `_training` twin is named only where it differs."""
    rows = defaultdict(list)
    for name in NAMES:
        original = name.removesuffix("_training")
        if name == original or original not in NAMES or row(name) != row(original):
            rows[row(name)].append(name)
    lines = ["| templates | reasoning format | reasons by default | switch | turn end |", "|---" * 5 + "|"]
    return "\n".join([*lines, *(f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in rows.items())])
