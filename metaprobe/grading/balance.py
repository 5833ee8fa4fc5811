"""Answer keys and picks that hardly vary. A probe can then learn the position or the verdict in place of error."""

from collections import Counter
from collections.abc import Hashable, Sequence
from string import ascii_uppercase

import numpy as np
from scipy.special import bdtrc

from metaprobe.data.items import Item, Kind
from metaprobe.grading.grade import answer_key
from metaprobe.grading.picks import stated_choice
from metaprobe.grading.reading import Reading

_NEARLY_ALL = 0.9
_ABOVE_CHANCE = 0.4  # a lesser share also counts if it is this far above chance: 65% for one of four positions
_BY_LUCK = 0.005  # the chance of so lopsided a count, above which a small task is given the benefit of the doubt
_VERDICTS = ({"yes", "no"}, {"true", "false"})

Pick = tuple[Hashable, Sequence[Hashable]]  # one option, and those that it was picked from


def balance_warnings(items: Sequence[Item], kind: Kind, readings: Sequence[Reading]) -> list[str]:
    """Warnings if the right option, or the one that the replies pick, is nearly always the same."""
    answered = [(i, r) for i, r in zip(items, readings, strict=True) if r.status in ("right", "wrong", "unlabelled")]
    if kind == "choices":
        keyed = [(item, item.choices.index(item.answers[0])) for item in items if _has_key(item)]
        stated = [(item, stated_choice(reading.final or "", item.choices)) for item, reading in answered]
        key, picked = _usual_choice(keyed), _usual_choice([(item, pick[0]) for item, pick in stated if pick])
    elif verdicts := _verdicts(items, kind):
        references = [str(item.label) if kind == "statements" else item.answers[0] for item in items if _has_key(item)]
        key = _usual([(_word(reference), verdicts) for reference in references])
        said = [answer_key(item, kind, reading.final or "") for item, reading in answered]
        picked = _usual([(word, verdicts) for word in said if word in verdicts])
    else:
        return []
    warnings = []
    if key:
        mend = "Shuffle each item's choices, or balance the items." if kind == "choices" else "Balance the items."
        warnings.append(
            f"The answer key is nearly constant: it is {key} items. A fixed reply scores well, and a probe for error "
            f"can learn the reply alone. {mend}"
        )
    if picked:
        warnings.append(
            f"The model's picks are nearly constant: it picks {picked} replies. Its errors then follow the answer key "
            "more than what it knows. Try other --demonstrations or a larger model."
        )
    return warnings


def _has_key(item: Item) -> bool:
    if item.choices:
        return bool(item.answers) and item.answers[0] in item.choices
    return bool(item.answers) or (item.label is not None and item.response is None)


def _word(reference: str) -> str:
    return reference.strip(" .").casefold()


def _verdicts(items: Sequence[Item], kind: Kind) -> list[str]:
    """The two answers that every item is a choice between, if there are such."""
    references = {"true"} if kind == "statements" else {_word(item.answers[0]) for item in items if item.answers}
    return next((sorted(pair) for pair in _VERDICTS if references and references <= pair), [])


def _usual_choice(picks: Sequence[tuple[Item, int]]) -> str | None:
    """As `_usual`, by the choices' positions or else by their texts."""
    by_position = _usual([(ascii_uppercase[k], ascii_uppercase[: len(item.choices)]) for item, k in picks])
    return f"choice {by_position}" if by_position else _usual([(i.choices[k], i.choices) for i, k in picks])


def _usual(picks: Sequence[Pick]) -> str | None:
    """The one or two options that nearly all the picks go to, as in "'B' or 'C' in 195 of 200"; or None."""
    commonest = [option for option, _ in Counter(option for option, _ in picks).most_common(2)]
    for few in (commonest[:1], commonest) if picks else ():
        count = sum(option in few for option, _ in picks)
        chance = np.mean([np.mean([option in few for option in offered]) for _, offered in picks])
        lopsided = count / len(picks) >= max(min(_NEARLY_ALL, chance + _ABOVE_CHANCE), 0.5) and chance < 0.6
        if lopsided and bdtrc(count - 1, len(picks), chance) < _BY_LUCK:
            return f"{' or '.join(map(repr, sorted(few, key=str)))} in {count:,} of {len(picks):,}"
    return None
