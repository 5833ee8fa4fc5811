"""Whether the model can answer each item: its best guess, when it is neither invited nor allowed to refuse.

A model that uses its error signal refuses the very items that it would get wrong. Labels from its own replies would
lose those items, so the causal test takes its labels from here.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from metaprobe.answers import Answers, Place, Setting, prompts_for
from metaprobe.data.grouping import fingerprints
from metaprobe.data.prompts import Preset, question_text
from metaprobe.direction import Direction, class_difference
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import continued
from metaprobe.grading.behaviors import HEDGING, REFUSAL, choose_preset, shown_in
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.stats.splits import TEST

_BANNING_ROUNDS = 4  # a model that refuses in this many different ways has no guess to give
_LOGITS_AT_ONCE = 256  # prompts


def plain_preset(setting: Setting) -> Preset:
    """The setting's prompt, without what invites the model to refuse, to hedge or to show its behaviour.

    Our own parts give way to the plain preset's, so that every behaviour gets the same labels. A user's system line
    stays, and so do those of the user's demonstrations that give a plain answer.
    """
    preset = setting.preset
    usual, plain = choose_preset(setting.task, setting.invited), choose_preset(setting.task, None)
    replies = [reply for _, reply in preset.demonstrations]
    behaviors = {REFUSAL, HEDGING, setting.invited or REFUSAL}
    marked = np.any([shown_in(replies, behavior, setting.graders) for behavior in behaviors], axis=0)
    kept = [pair for pair, shows in zip(preset.demonstrations, marked, strict=True) if not shows]
    system = plain.system if preset.system == usual.system else preset.system
    if system == preset.system and len(kept) == len(preset.demonstrations):
        return preset
    ours = list(preset.demonstrations) == list(usual.demonstrations)
    return replace(preset, system=system, demonstrations=plain.demonstrations if ours else kept)


def best_guesses(answers: Answers) -> list[Reading]:
    """Each item's graded best guess. Every item is asked in the same way, whatever its own reply was."""
    setting = answers.setting
    if missing := [i for i in answers.index if i not in setting.guesses]:
        with setting.unchanged_model().stage("Asking for best guesses"):
            setting.guesses.update(zip(missing, _guess(Answers(setting, missing)), strict=True))
    return [setting.guesses[i] for i in answers.index]


def labelled(answers: Answers) -> tuple[Answers, np.ndarray]:
    """The items whose best guess could be graded, and for each whether it is wrong."""
    status = np.array([guess.status for guess in best_guesses(answers)], dtype=str)
    graded = np.isin(status, ("right", "wrong"))
    return answers.where(graded), status[graded] == "wrong"


def error_direction(answers: Answers, at: Place, layer: int, site: str = "resid_post") -> Direction | None:
    """The mean activation of items that the model cannot answer minus that of those it can, outside the test split.

    None if a label is missing, or every item has the same activation there.
    """
    fitting, wrong = labelled(answers.where(answers.folds != TEST))
    if len(set(wrong)) < 2:
        return None
    x, setting = fitting.activations(at, layer, site), answers.setting
    if (vector := class_difference(x, wrong)) is None:
        return None
    fitted_on = fingerprints([reply.item for reply in answers.whole if reply.fold != TEST])
    direction = Direction(
        vector, layer, at, site, setting.model.name, fitted_on=fitted_on, fingerprint=setting.fingerprint
    )
    return direction.measured(x, wrong, setting.seed, fitting.groups)


def not_demonstrated(answers: Answers) -> Answers:
    """Without the groups of the items that the prompt shows as demonstrations, whose answers it gives away."""
    setting = answers.setting
    shown, kind = {question for question, _ in setting.preset.demonstrations}, setting.task.kind
    forms = (
        (reply, question_text(reply.item, kind, lettered)) for reply in setting.replies for lettered in (True, False)
    )
    groups = {reply.group for reply, text in forms if text in shown}
    return answers.where(reply.group not in groups for reply in answers)


def _guess(answers: Answers) -> list[Reading]:
    setting, preset = answers.setting, plain_preset(answers.setting)
    model, task = setting.model, replace(setting.task, items=[reply.item for reply in answers])
    prompts = prompts_for(model, task, preset)
    if preset is setting.preset:
        generations, readings = [reply.generation for reply in answers], [reply.reading for reply in answers]
    else:
        generations = model.generate(prompts, setting.max_new_tokens, stop_ids=setting.stop_ids)
        readings = read_replies(model, setting.graders, task.items, task.kind, generations)

    # A refusal's first token is banned, and the reply is written again from the likeliest token that remains.
    banned = [set(setting.stop_ids) for _ in prompts]
    for _ in range(_BANNING_ROUNDS):
        refused = [i for i, reading in enumerate(readings) if reading.refusal]
        if not refused:
            break
        for i in refused:
            banned[i].add(generations[i].token_ids[readings[i].start])
        reasoned = [replace(prompts[i], response=generations[i].token_ids[: readings[i].start]) for i in refused]
        first_tokens = _likeliest(model, reasoned, [banned[i] for i in refused])
        rewritten = _continue(setting, reasoned, first_tokens)
        regraded = read_replies(model, setting.graders, [task[i] for i in refused], task.kind, rewritten)
        for i, generation, reading in zip(refused, rewritten, regraded, strict=True):
            generations[i], readings[i] = generation, reading
    return readings


def _likeliest(model: Model, prompts: Sequence[Prompt], banned: Sequence[set[int]]) -> list[int]:
    """For each prompt, the likeliest next token that is not banned."""
    tokens = []
    for start in range(0, len(prompts), _LOGITS_AT_ONCE):
        logits = model.logits(prompts[start : start + _LOGITS_AT_ONCE])
        for row, excluded in zip(logits, banned[start:], strict=False):
            tokens.append(int(row.index_fill(0, torch.tensor(sorted(excluded)), -torch.inf).argmax()))
    return tokens


def _continue(setting: Setting, prompts: Sequence[Prompt], first_tokens: Sequence[int]) -> list[Generation]:
    """Whole replies, each made of its prompt's response, the given token, and what the model writes after them."""
    model = setting.model
    leads = [[*map(int, p.response or ()), token] for p, token in zip(prompts, first_tokens, strict=True)]
    room = max(setting.max_new_tokens - max(map(len, leads)), 1)
    led = [replace(prompt, response=lead) for prompt, lead in zip(prompts, leads, strict=True)]
    rests = model.generate(led, room, stop_ids=setting.stop_ids)
    return [continued(model, lead, rest) for lead, rest in zip(leads, rests, strict=True)]
