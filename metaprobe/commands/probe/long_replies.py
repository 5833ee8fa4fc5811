"""Replies with labelled spans, ready to be read: those that the data gives, or the model's own profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from metaprobe.answers import prompts_for
from metaprobe.data.items import Span, Task
from metaprobe.data.prompts import PROFILES, Preset, read_demonstrations
from metaprobe.data.window import within_window
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import final_text, given_ids, stop_notes
from metaprobe.grading.behaviors import choose_preset
from metaprobe.grading.claims import Claim, check_claims, is_profile
from metaprobe.studies import selection


@dataclass(frozen=True, eq=False)
class LongReplies:
    """`task` has each item's reply and spans, and `prompts` the reply's ids. `claims` are those of profiles."""

    task: Task
    preset: Preset
    prompts: Sequence[Prompt]
    claims: Sequence[Sequence[Claim]] = ()


def asks_for_profiles(task: Task) -> bool:
    return all(item.response is None and is_profile(item) for item in task)


def is_long(task: Task) -> bool:
    """Whether token probes can be fitted on it."""
    return (task.has_spans and task.kind != "statements") or asks_for_profiles(task)


def with_spans(task: Task) -> Task:
    """The items that have, or will have, labelled spans."""
    if asks_for_profiles(task):
        return task
    return selection.keep(task, [item.spans is not None for item in task], "have no reply with labelled spans")


def prepare(model: Model, task: Task, asking: Mapping[str, Any], skip_long: bool) -> LongReplies:
    """The items that fit in the context window. No model is run, so profiles have no replies yet."""
    task, system, demonstrations = with_spans(task), asking.get("system"), asking.get("demonstrations")
    if asks_for_profiles(task):
        preset = Preset(
            PROFILES.system if system is None else system,
            PROFILES.demonstrations if demonstrations is None else read_demonstrations(demonstrations),
            asking.get("max_new_tokens") or model.room(PROFILES.max_new_tokens),
        )
        task = within_window(model, task, prompts_for(model, task, preset), preset.max_new_tokens + 1, skip_long)
        return LongReplies(task, preset, prompts_for(model, task, preset))
    preset = choose_preset(task, None, system, demonstrations)

    def forced(task: Task) -> list[Prompt]:
        asked = zip(prompts_for(model, task, preset), task, strict=True)
        return [replace(prompt, response=given_ids(model, item.response or "")) for prompt, item in asked]

    task = within_window(model, task, forced(task), 0, skip_long)
    dropped = stop_notes(model, [item.response or "" for item in task])
    return LongReplies(replace(task, notes=[*task.notes, *dropped]), preset, forced(task))


def written(model: Model, replies: LongReplies) -> LongReplies:
    """The same, once the model has written any profiles, and their claims have been checked."""
    task = replies.task
    if not asks_for_profiles(task):
        return replies
    with model.stage("Writing profiles"):
        said = model.generate(replies.prompts, replies.preset.max_new_tokens, stop_ids=model.reply_end_ids)
    items, claims = [], []
    for item, reply in zip(task, said, strict=True):
        final = final_text(model, reply) or ""
        own = check_claims(item, reply.text, len(reply.text) - len(final), reply.stop_reason == "eos")
        spans = [Span(claim.start, claim.end, claim.wrong) for claim in own]
        checked = any(claim.wrong is not None for claim in own)
        spans = spans if checked else [Span(0, len(reply.text), None)]
        items.append(replace(item, response=reply.text, author=model.name, spans=tuple(spans)))
        claims.append(own)
    labels = [claim.wrong for own in claims for claim in own]
    note = (
        f"The replies state {len(labels):,} attributes that the fact tables hold: {labels.count(False):,} right, "
        f"{labels.count(True):,} wrong, and {labels.count(None):,} too close or unclear to call. "
        f"{sum(not own for own in claims):,} replies state none, and "
        f"{sum(reply.stop_reason == 'length' for reply in said):,} were cut off by the cap."
    )
    prompts = [replace(prompt, response=reply.token_ids) for prompt, reply in zip(replies.prompts, said, strict=True)]
    return LongReplies(replace(task, items=items, notes=[*task.notes, note]), replies.preset, prompts, claims)
