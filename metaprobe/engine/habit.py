"""Whether a model reasons unasked. Models that do and models that do not can share a template, so it is tried."""

from collections.abc import Sequence

from metaprobe.engine.decode import run_batch
from metaprobe.engine.job import Job, Row
from metaprobe.engine.plain import Plain
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.template import Template

_QUESTION = [{"role": "user", "content": "What is 17 times 23?"}]


def opens_reasoning(layout: ModelLayout, template: Template) -> bool:
    """Whether the greedy reply to a small sum starts with the opening tag. For most models this takes one pass."""
    opening = template.reasoning.opening.strip()
    prompt = template.tokens.encode(template.render(_QUESTION)[0])[0]
    most = len(template.tokens.following(opening)) + 2  # a line break may come first
    if layout.context and len(prompt) + most > layout.context:
        return False
    said: list[int] = []
    while len(said) < most and opening.startswith(text := template.tokens.spell(said).strip()) and text != opening:
        said.append(_likeliest(layout, [*prompt, *said]))
    return template.reasoning.opens(template.tokens.spell(said))


def _likeliest(layout: ModelLayout, ids: Sequence[int]) -> int:
    """Outside the scheduler, so that no process waits for another and nothing is stored."""
    row = Row(tuple(ids), reads=(len(ids) - 1,))
    return int(run_batch(Plain(layout, Job(keep_logits=True), [row]))["logits"].argmax())
