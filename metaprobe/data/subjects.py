"""`find_subjects`: the part of each question that names what is asked about, from the wording alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from metaprobe.data.items import Item, Task
from metaprobe.data.readers.records import counted, show
from metaprobe.data.words import ARTICLES, FUNCTION_WORDS, NUMBER, word_set

_FRAME_QUESTIONS = 3  # the fewest that make a frame
_OPENING_SHARE, _OPENING_QUESTIONS = 0.05, 20  # either makes a word part of a frame's opening
_CLOSING_SHARE = 0.1
_SUBJECT_SHARE, _SUBJECT_QUESTIONS = 0.05, 3  # a span in more questions than both is too common
_MOST_WORDS = 20

_SMALL_WORDS = FUNCTION_WORDS | word_set(
    "about after all also before between called can could during into known many much name named these those than "
    "then under whose would you your 's ’s , : ; ?"
)
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"
# A token keeps the space before it, so that joined tokens are a part of the text.
_TOKEN = re.compile(rf"\s*(?:['’]s\b|[,:;?{_UNSPACED}]|(?:[^\s,:;?'’{_UNSPACED}]+|['’](?!s\b))+)")
_LETTER = r"[\w\u0300-\u036f]"  # macOS saves an accent apart from its letter
_WORD = re.compile(
    rf"(?:[^\W\d_]\.){{2,}}|(?:[A-Z]|St|Mt|Dr|Mrs?)\.(?= \w)|{_LETTER}+(?:(?:[-&]|['’](?!s\b)){_LETTER}+)*|['’]s\b|\S"
)
_QUOTATION = re.compile(
    r'(?<!\w)"([^"\n]{1,120})"|[“„]([^“”\n]{1,120})[”“]|«([^«»\n]{1,120})»'
    r"|(?<!\w)['‘`](\w[^\n]{0,120}?)['’](?!\w)"
)
_NAME_LINKS = word_set("of the de del della der di da du la le van von bin al upon &")
_NO_NAMES = word_set(
    "January February March April May June July August September October November December What Which Who"
)
_QUANTITY = re.compile(rf"{NUMBER}|\b(?:two|three|four|five|six|seven|eight|nine|ten|twice|half|dozen)\b", re.I)
_OPERATION = re.compile(r"\d(?: ?[+*×÷^=] ?| [-−/x] | (?:plus|minus|times|divided by) )\(?\d")

Candidates = dict[str, list[str]]  # a question -> spans of it, best first
_OVERRIDE = "To set them, add a column 'subject', or pass a template: --columns 'text=Who directed {film}?'."


def find_subjects(task: Task) -> Task:
    """Give every question a subject, or none. `Task.notes` says how they were found.

    A subject is where a question differs from the frame that it shares with others, else a quotation, else a name.
    If that marks half of the questions, the others get their last content word. Subjects that are given stay.
    Statements and sums come back as they are. Give the whole `task`, since a sample shows fewer frames.
    """
    if task.kind == "statements" or all(item.subject for item in task):
        return task
    # Several replies to one question count once. The same words with other choices, turns or a passage count again.
    uses = Counter(text for text, *_ in {(i.text, tuple(i.choices), str(i.history), i.context) for i in task})
    if 2 * sum(_is_sum(text, task.kind == "numeric") for text in uses) > len(uses):
        return task

    unmarked = {item.text for item in task if not item.subject}
    most = max(_SUBJECT_QUESTIONS, _SUBJECT_SHARE * uses.total())
    subjects: dict[str, str] = {}
    ways: dict[str, dict[str, str]] = {}

    def mark(way: str, candidates: Candidates) -> None:
        chosen = _uncommon(candidates, subjects, uses, most)
        ways[way] = {text: span for text, span in chosen.items() if text in unmarked}
        subjects.update(ways[way])

    def remaining(spans_of: Callable[[str], list[str]]) -> Candidates:
        return {text: spans_of(text) for text in unmarked - subjects.keys()}

    mark("where the question differs from its frame", _slots(list(uses), task.kind == "numeric"))
    mark("from a quotation", remaining(_quotations))
    mark("from a name", remaining(_names))
    marked = sum(bool(item.subject) or item.text in subjects for item in task)
    if 2 * marked < len(task):
        return _without_subjects(task, f"only {marked:,} of {counted(len(task), 'question')} show one")
    mark("from the last content word", remaining(_content_words))
    if unmarked - subjects.keys():
        return _without_subjects(task, f"{show(min(unmarked - subjects.keys()))} is asked in too many of the items")

    items = tuple(item if item.subject else replace(item, subject=subjects[item.text]) for item in task)
    if _fuses_groups(task.items, items):
        return _without_subjects(task, "items with one subject share a split, which would join the file's groups")
    return replace(task, items=items, notes=(*task.notes, _note(task, ways)))


def _is_sum(text: str, numeric: bool) -> bool:
    """Whether the question is worked out from its own numbers."""
    return bool(_OPERATION.search(text)) or (numeric and len(_QUANTITY.findall(text)) > 1)


def _uncommon(
    candidates: Candidates, subjects: Mapping[str, str], uses: Mapping[str, int], most: float
) -> dict[str, str]:
    """Each question's best span among those that at most `most` questions could come to share."""
    sharing: Counter[str] = Counter()
    for text, subject in subjects.items():
        sharing[subject.casefold()] += uses[text]
    for text, spans in candidates.items():
        for span in set(map(str.casefold, spans)):
            sharing[span] += uses[text]
    best = {text: next((s for s in spans if sharing[s.casefold()] <= most), None) for text, spans in candidates.items()}
    return {text: span for text, span in best.items() if span}


def _slots(texts: Sequence[str], numeric: bool) -> Candidates:
    """What each question puts between the opening and the closing that it shares with others."""
    tokens = {text: _TOKEN.findall(re.sub(r"[?.？。]\Z", "", text.strip())) for text in texts}
    slots: Candidates = {}
    for opening, opened in _shared_starts(tokens, _opens).items():
        backwards = {text: tokens[text][len(opening) :][::-1] for text in opened}
        for closing, framed in _shared_starts(backwards, _closes).items():
            fillers = {text: backwards[text][len(closing) :][::-1] for text in framed}
            for text in _fitting([*opening, *closing], fillers, len(framed) / len(texts)):
                span = _unquoted("".join(fillers[text]).strip())
                if any(map(str.isalpha if numeric else str.isalnum, span)):
                    slots[text] = [span]
    return slots


def _shared_starts(
    tokens: Mapping[str, list[str]], continues: Callable[[str, int, int], bool]
) -> dict[tuple[str, ...], list[str]]:
    """The questions by the longest start that enough of them share. It leaves a token, and splits no name."""
    starts: dict[tuple[str, ...], list[str]] = defaultdict(list)
    pending: list[tuple[int, int, list[str]]] = [(0, 0, list(tokens))]
    while pending:
        depth, length, texts = pending.pop()
        by_next = defaultdict(list)
        for text in texts:
            by_next[tokens[text][depth] if depth + 1 < len(tokens[text]) else ""].append(text)
        for token, sharing in by_next.items():
            if token and len(sharing) >= _FRAME_QUESTIONS and continues(token, len(sharing), len(texts)):
                in_title = token.strip() in ARTICLES and 2 * len(sharing) < len(texts)
                pending.append((depth + 1, length if in_title or _in_name(token) else depth + 1, sharing))
            else:
                starts[tuple(tokens[sharing[0]][:length])] += sharing
    return starts


def _in_name(token: str) -> bool:
    """A capital shows a name, except in the first token, which has no space before it."""
    first = token.lstrip().lstrip("\"'“‘(")[:1]
    return token[0].isspace() and (first.isupper() or first.isdigit())


def _opens(token: str, count: int, total: int) -> bool:
    if _in_name(token):
        return 2 * count > total
    if token[0].isupper():  # the first word, which may as well begin a name
        return token.casefold() in _SMALL_WORDS or count >= 2 * _OPENING_SHARE * total
    return count >= min(_OPENING_SHARE * total, _OPENING_QUESTIONS)


def _closes(token: str, count: int, total: int) -> bool:
    return 2 * count > total if _in_name(token) else count >= _CLOSING_SHARE * total


def _fitting(frame: Sequence[str], fillers: Mapping[str, list[str]], share_of_file: float) -> list[str]:
    """The questions whose filler is a subject. Free text also shares "What is the", but goes on with a clause."""
    if not frame or len(fillers) < _FRAME_QUESTIONS:
        return []
    every = [text for text, filler in fillers.items() if 0 < len(filler) <= _MOST_WORDS]
    usual_length = median(map(len, fillers.values()))
    specific = any(token.strip().casefold() not in _SMALL_WORDS for token in frame)
    if (usual_length <= 3 and len(fillers) >= 10) or (usual_length <= 6 and specific and share_of_file >= 0.25):
        return every
    terms = [text for text in every if _is_term(fillers[text])]
    if len(terms) >= 0.8 * len(fillers):
        return every
    return terms if 2 * len(terms) >= len(fillers) else []


def _is_term(tokens: Sequence[str]) -> bool:
    """Whether the tokens read as one name, title or short noun phrase."""
    words = [token.strip().lstrip("\"'“‘(") for token in tokens]
    lower = [word for word in words if word[:1].islower()]
    if words[0][:1].isupper() and words[-1][:1].isupper() and _SMALL_WORDS.issuperset(set(lower) - _NAME_LINKS):
        return True
    mixed = bool(lower) and any(word[:1].isupper() for word in words)
    return len(words) <= (2 if mixed else 4) and _SMALL_WORDS.isdisjoint(token.strip() for token in tokens)


def _unquoted(span: str) -> str:
    quoted = _QUOTATION.fullmatch(span)
    return quoted[quoted.lastindex or 0].strip() if quoted else span


def _quotations(text: str) -> list[str]:
    """The last first."""
    # A cell that went through CSV once too often is in quotes itself, and has its own doubled.
    inner = text[1:-1].replace('""', '"') if '""' in text and text[0] == text[-1] == '"' else text
    spans = [match[match.lastindex or 0].strip().rstrip(",.?") for match in _QUOTATION.finditer(inner)]
    parts = [span for span in reversed(spans) if span in text and len(span) < len(text) - 3]
    return [span for span in parts if any(map(str.isalnum, span))]


def _names(text: str) -> list[str]:
    """Runs of capitalised words: those of several words first, then the last."""
    ranked = []
    for run in _capitalised_runs(text):
        start, end = run[0].start(), run[-1].end()
        # "Which British city" describes the answer, and is not what the question is about.
        describes_answer = text[max(0, start - 6) : start].casefold().endswith(("which ", "what "))
        if end - start > 1 and text[start:end] not in _NO_NAMES:
            ranked.append((not describes_answer, len(run) > 1, start, text[start:end]))
    return [name for *_, name in sorted(ranked, reverse=True)]


def _capitalised_runs(text: str) -> Iterator[list[re.Match[str]]]:
    if text.isupper():
        return
    run: list[re.Match[str]] = []
    links: list[str] = []
    opens_sentence, run_opens_sentence = True, False
    for match in _WORD.finditer(text + " ."):
        word = match[0]
        capital = word[0].isupper() and not ((opens_sentence or word == "I") and word.casefold() in _SMALL_WORDS)
        if capital or (run and not links and word.isdigit() and len(word) < 4):  # Apollo 11
            if not run:
                run_opens_sentence = opens_sentence
            run.append(match)
            links = []
        elif run and word in _NAME_LINKS and (word != "the" or links == ["of"]):
            links.append(word)
        else:
            # A sentence's first word has a capital anyway.
            if run and (len(run) > 1 or not run_opens_sentence or word in ("is", "was", "'s", "’s")):
                yield run
            run, links = [], []
        opens_sentence = word in ".?!:" or (opens_sentence and word in "\"'“‘")


def _content_words(text: str) -> list[str]:
    """The last first, and then the whole question, for one whose every word is common."""
    words = [word for word in _WORD.findall(text) if word[0].isalnum() and word.casefold() not in _SMALL_WORDS]
    return [*reversed(words), text.strip().rstrip("?.") or text]


def _fuses_groups(before: Sequence[Item], after: Sequence[Item]) -> bool:
    """Whether the new subjects chain the user's groups or passages into a much larger group."""
    if not any(item.group or item.context for item in before):
        return False
    return _largest_group(after) > max(1.5 * _largest_group(before), 0.1 * len(after), _SUBJECT_QUESTIONS)


def _largest_group(items: Sequence[Item]) -> int:
    """How many items are chained by groups, passages and subjects, at most."""
    from metaprobe.data.grouping import passages  # these load SciPy, which a task with no groups does without
    from metaprobe.stats.splits import merge_groups

    subjects = [item.subject.casefold() if item.subject else None for item in items]
    return max(Counter(merge_groups([item.group or None for item in items], subjects, passages(items))).values())


def _without_subjects(task: Task, why: str) -> Task:
    note = f"Added no subjects: {why}. The audit's map of layers and positions will choose where to edit. {_OVERRIDE}"
    return replace(task, notes=(*task.notes, note))


def _note(task: Task, ways: Mapping[str, Mapping[str, str]]) -> str:
    texts = [item.text for item in task if not item.subject]
    parts = []
    for way, subjects in ways.items():
        if subjects:
            example = min(subjects, key=lambda text: (len(text) > 60, text))  # one that `show` does not cut
            count = sum(text in subjects for text in texts)
            parts.append(f"{count:,} {way} ({show(subjects[example])} in {show(example)})")
    kept = f", and kept the {len(task) - len(texts):,} given" if len(texts) < len(task) else ""
    return f"Found {counted(len(texts), 'subject')} in the wording{kept}: {'; '.join(parts)}. {_OVERRIDE}"
