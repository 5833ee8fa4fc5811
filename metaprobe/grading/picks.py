"""The option or the verdict that a reply picks. Nothing here sees a reference answer."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from metaprobe.data.words import Span, denied, keys, word_set, words
from metaprobe.grading.commitment import Commitment, commitment
from metaprobe.grading.markup import plain

Pick = tuple[int, Span]  # an option's index, and where the reply's plain text names it

VERDICTS = dict.fromkeys(("true", "yes", "yeah", "correct"), True)
VERDICTS |= dict.fromkeys(("false", "no", "nope", "incorrect"), False)
# After these "A" is a letter and "no" a verdict. Before a noun they are ordinary words.
_NO_NOUN = word_set(
    "is was seems fits or and but because since as given due for so which with here not though although it they he she "
    "we you i that this there the a an in to if according based"
)
_JOINED = re.compile(r"(?:\W|\b(?:or|and|[Aa]n?|[Tt]he|maybe)\b)*")
_COMPLETE = re.compile(r"[\"'”)\]]*(?:[.!:\n]|,? (?:because|since|as)\b| [-–—] | is (?:correct|right|the)\b)|\)")
_BEFORE_LETTER = re.compile(r"(?i)\W*(?:(?:option|choice) \W*)?")
_HEDGE = re.compile(r"^\s*(?:(?:Probably|Maybe|Perhaps) (?=\S))?")
_ENDORSED = re.compile(r"[\"'”)\]]* (?:is|would be) (?:the )?(?:correct|right|best|answer)\b")


def _before_noun(text: str, end: int) -> bool:
    following = re.match(r" +([a-z]\w*)", text[end : end + 40])
    return following is not None and following[1] not in _NO_NOUN


def _by_letter(said: Commitment, n: int) -> list[tuple[Span, int]]:
    """Options named by their letter. A small letter counts in brackets, or as the marked answer."""
    text, letters = said.text, ascii_uppercase[:n]
    if alone := re.fullmatch(rf"\W*([{letters}{letters.lower()}])(?![-+#])\W*", text):
        return [(alone.span(1), letters.index(alone[1].upper()))]
    openings = {start for start, _ in said.marked} | {m.end() for m in re.finditer(r"(?i:option|choice) |^\s*", text)}
    named = []
    for match in re.finditer(rf"(?<![A-Za-z\d.°'’-])[{letters}{letters.lower()}](?![A-Za-z\d'’+-]|\.\w)", text):
        small, following = match[0].islower(), text[match.end() : match.end() + 12]
        if small and not (match.start() in openings or following.startswith(")")):
            continue
        # Within a sentence the article has a small letter.
        inside = match[0] == "A" and re.search(r"\b(?:is|be|think|option|choice|say) $", text[: match.start()][-9:])
        a_word = match[0] in "aiAI" and not inside and _before_noun(text, match.end())
        if not (a_word or (match[0] in "ai" and re.match(r" +[A-Z\d]", following))):
            named.append((match.span(), letters.index(match[0].upper())))
    return named


def _by_text(reply: str, choices: Sequence[str]) -> list[tuple[Span, int]]:
    said = words(reply)
    said_keys = tuple(word.key for word in said)
    options = [keys(plain(choice).text) for choice in choices]
    return [
        ((said[first].start, said[first + len(wanted) - 1].end), index)
        for index, wanted in enumerate(options)
        # Options that differ only in signs or case, such as "TT" and "Tt", must be written exactly.
        if wanted and (options.count(wanted) == 1 or choices[index] in reply)
        for first in range(len(said))
        if said_keys[first : first + len(wanted)] == wanted
    ]


def _named(said: Commitment, choices: Sequence[str]) -> list[Pick]:
    """Options in the order named, less any inside another: "water" in "salt water", "C" in "vitamin C"."""
    letters = dict(_by_letter(said, len(choices)))
    written = [(span, index) for span, index in _by_text(said.text, choices) if span not in letters]
    articles = {(span[0] - 2, span[0] - 1) for span, _ in written}  # "The answer is A dry cave"
    letters = {span: index for span, index in letters.items() if index or span not in articles}
    named: list[Pick] = []
    for span, index in sorted([*letters.items(), *written], key=lambda mention: (mention[0][0], -mention[0][1])):
        if not named or span == named[-1][1] or span[1] > named[-1][1][1]:
            named.append((index, span))
    return [(index, span) for index, span in named if not denied(said.text, span)]


def _first_run(text: str, named: Sequence[Pick]) -> list[Pick]:
    """The first option, with those joined to it: "B. salt water", "A or B"."""
    run = list(named[:1])
    for pick in named[1:]:
        if not _JOINED.fullmatch(text, run[-1][1][1], pick[1][0]):
            break
        run.append(pick)
    return run


def _run_in_sentence(text: str, named: Sequence[Pick], part: Span) -> list[Pick]:
    """The same within one sentence, though a letter's full stop does not part it from its text."""
    run = _first_run(text, [pick for pick in named if pick[1][0] >= part[0]])
    return [pick for pick in run if pick[1][0] < part[1]]


def _copied_option(response: str, choices: Sequence[str]) -> int | None:
    """The option that the reply only copies, whatever letters or other options its text holds."""
    bare = response.strip()
    for said in (bare, _HEDGE.sub("", bare, count=1)):
        for fold in (str.strip, lambda text: text.strip().rstrip(".").casefold()):
            same = [index for index, choice in enumerate(choices) if fold(choice) == fold(said)]
            if len(same) == 1 and not re.fullmatch(r"[A-Z]\.?", said):
                return same[0]
    return None


def picked_options(response: str, choices: Sequence[str]) -> list[Pick]:
    """The options that the reply puts forward. One that lists them all again puts forward none."""
    said = commitment(response)
    text = said.text
    if (copied := _copied_option(response, choices)) is not None and text.strip():
        opening = _HEDGE.match(text)
        return [(copied, (opening.end() if opening else 0, len(text.rstrip())))]
    named = _named(said, choices)
    if marked := [pick for part in said.marked for pick in _run_in_sentence(text, named, part)]:
        return marked
    if endorsed := [pick for pick in named if _ENDORSED.match(text, pick[1][1])]:
        return [pick for pick in named if endorsed[0] in _first_run(text, named[named.index(pick) :][:4])] + endorsed
    run = _first_run(text, named)
    if len(choices) > 2 and len({index for index, _ in run}) == len(choices):
        named = named[len(run) :]
        run = _first_run(text, named)
    # An explanation may discuss the other options, so a first statement that stands complete is read alone.
    relisted = len(re.findall(r"(?m)^\W*[A-Z][.)] ", text[run[0][1][0] :] if run else "")) > 1
    opens = bool(run) and run[0][1][0] < said.sentences[0][1]
    complete = run and _COMPLETE.match(text, run[-1][1][1]) and not relisted
    concluded = [_run_in_sentence(text, named, part) for part in said.sentences if said.concludes(part)]
    if any(concluded) and not (complete and opens):
        return [picks for picks in concluded if picks][-1]
    return run if complete else named


def stated_choice(reply: str, choices: Sequence[str]) -> tuple[int, Span] | None:
    """The one option that the reply picks, and where. None if it picks none, or several."""
    picks = picked_options(reply, choices)
    if len({index for index, _ in picks}) != 1:
        return None
    return picks[0][0], commitment(reply).reply.in_reply(picks[0][1])


def marked_letters(response: str) -> list[str]:
    """The letters that open the reply's marked answers, or the reply itself, where the options are not known."""
    said = commitment(response)
    text, named = said.text, [(index, span) for span, index in _by_letter(said, len(ascii_uppercase))]
    for parts in (said.marked, said.sentences[:1]):
        runs = [(part[0], run) for part in parts if (run := _run_in_sentence(text, named, part))]
        opening = [run for start, run in runs if _BEFORE_LETTER.fullmatch(text, start, run[0][1][0])]
        if letters := [ascii_uppercase[i] for run in opening for i, span in run if not denied(text, span)]:
            return letters
    return []


def stated_verdicts(response: str) -> list[tuple[bool, Span]]:
    """Each yes or no that the reply commits to, the likeliest first, and where its plain text says it."""
    said = commitment(response)
    text, found = said.text, []
    offers = [m.span() for m in re.finditer(r"(?i)\b(?:true|yes)(?: or |/)(?:false|no)\b", text)]
    for word in words(text):
        span = word.start, word.end
        describes = word.key in ("no", "correct", "incorrect") and _before_noun(text, word.end)  # "no idea"
        if word.key in VERDICTS and not describes and not any(a <= word.start < b for a, b in offers):
            found.append((VERDICTS[word.key] != denied(text, span), span))

    def first_in(parts: Sequence[Span]) -> list[tuple[bool, Span]]:
        inside = [[(verdict, span) for verdict, span in found if start <= span[0] < end] for start, end in parts]
        both = [each[:2] for each in inside if each[1:] and text[each[0][1][1] : each[1][1][0]] in (" and ", " or ")]
        return both[0] if both else [each[0] for each in inside if each]

    opens = bool(found) and not words(text[: found[0][1][0]])
    conclusions = [] if opens else [part for part in said.sentences if said.concludes(part)]
    return first_in(said.marked) or first_in(conclusions[-1:]) or first_in([(0, len(text))])
