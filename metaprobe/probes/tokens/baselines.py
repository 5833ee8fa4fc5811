"""What can be told of a token with no activations: from its probability, its identity and place, and the text."""

import re
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression

from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.probes.surface import Surface, text_scores
from metaprobe.probes.tokens.crossfit import token_folds
from metaprobe.probes.tokens.detector import log_scale
from metaprobe.probes.tokens.table import TokenTable, first_rows, last_rows
from metaprobe.stats.splits import FOLDS

LABELS = {
    "token_probability": "token probability",
    "token_entropy": "token entropy",
    "token_identity": "token identity and position",
    "token_text": "text-only classifier",
    "token_overlap": "overlap with the context",
    "token_imitation": "imitation of the probe by the text",
}
_HASHED = 2**17  # columns
_WORD = re.compile(r"\w+")
_BINS = 20  # of a token's place in its reply


def unfitted_baselines(table: TokenTable) -> dict[str, np.ndarray]:
    """The scores that need no labels."""
    return _from_outputs(table) | {"token_overlap": _novelty(table).sum(1)}


def _from_outputs(table: TokenTable) -> dict[str, np.ndarray]:
    return {"token_probability": log_scale(table.surprisal), "token_entropy": log_scale(table.entropy)}


def fit_baselines(table: TokenTable, probe: Nested) -> dict[str, Nested]:
    """Each of `LABELS`, for every token, on the probe's folds."""
    folds = token_folds(table)
    scores = {name: folds.fixed(values) for name, values in _from_outputs(table).items()}
    identity = sparse.hstack([_hashed((f"{token}",) for token in table.ids), _places(table)], format="csr")
    wording = sparse.hstack([identity, _hashed(_surroundings(table))], format="csr")
    scores["token_identity"] = _fitted(table, identity)
    scores["token_overlap"] = _fitted(table, _novelty(table))
    passages = (_passage_scores(table, units) for units in (table.sentence, table.reply))
    scores["token_text"] = _stacked(table, [_fitted(table, wording), *(s for s in passages if s is not None)])
    scores["token_imitation"] = Surface(folds, {}, wording).imitation(probe)
    return {name: scores[name].astype(np.float32) for name in LABELS}


def _fitted(table: TokenTable, features: np.ndarray | sparse.csr_matrix) -> Nested:
    def scorer(train: np.ndarray) -> np.ndarray:
        return _log_odds(table, features, train, c=0.3).astype(np.float32)

    return token_folds(table).fit(scorer)


def _stacked(table: TokenTable, parts: list[Nested]) -> Nested:
    folds = token_folds(table).folds
    return np.stack([_log_odds(table, np.stack([p[k] for p in parts], 1), folds != k, c=1.0) for k in range(FOLDS)])


def _log_odds(table: TokenTable, features: np.ndarray | sparse.csr_matrix, train: np.ndarray, c: float) -> np.ndarray:
    """Centred, since a fold's rate of error must not follow from the other folds'."""
    train = train & (table.weights > 0)
    classifier = LogisticRegression(C=c, solver="liblinear", intercept_scaling=10, tol=1e-3, random_state=0)
    scores = classifier.fit(features[train], table.wrong[train], table.weights[train]).decision_function(features)
    return np.asarray(scores - scores[train].mean())


def _hashed(rows: Iterator[tuple[str, ...]]) -> sparse.csr_matrix:
    hashed = FeatureHasher(_HASHED, input_type="string", alternate_sign=False, dtype=np.float32).transform(rows)
    return hashed[:, hashed.getnnz(axis=0) > 0]


def _position(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's index in its unit, and that as a share of the unit's length."""
    firsts = first_rows(units)
    sizes = np.diff(firsts, append=len(units))
    index = np.arange(len(units)) - np.repeat(firsts, sizes)
    return index, index / np.repeat(sizes, sizes)


def _places(table: TokenTable) -> sparse.csr_matrix:
    """A token's place in its reply and in its sentence, as trends and as bins."""
    (index, share), (local, local_share) = _position(table.reply), _position(table.sentence)
    sentence = table.sentence - table.sentence[np.arange(len(table)) - index]
    trends = np.stack([np.log1p(index), share, np.log1p(local), local_share], axis=1)
    bins = np.stack([index, 3 * np.log2(index + 1), _BINS * share, local, sentence], axis=1).astype(int)
    binned = _hashed(tuple(f"{kind}:{value}" for kind, value in enumerate(row)) for row in bins)
    return sparse.hstack([trends.astype(np.float32), binned], format="csr")


def _surroundings(table: TokenTable) -> Iterator[tuple[str, ...]]:
    """For each token, its shape and the tokens before it, which are all that the model has seen."""
    for first, last in zip(first_rows(table.reply), last_rows(table.reply), strict=True):
        ids, shape, topic = (
            [-1, -1, -1, *table.ids[first : last + 1].tolist()],
            "",
            table.items[table.reply[first]].topic,
        )
        for i, row in enumerate(range(first, last + 1)):
            a, b, c, own = ids[i : i + 4]
            before, shape = shape, _shape(table.text(row, row))
            yield f"3:{a}", f"2:{b}", f"1:{c}", f"{b},{c}", f"{c}+{own}", shape, f"{before}>{shape}", f"topic:{topic}"


def _shape(token: str) -> str:
    return (
        "digit" if token[:1].isdigit() else "capital" if token[:1].isupper() else "word" if token.isalpha() else "mark"
    )


def _passage_scores(table: TokenTable, units: np.ndarray) -> Nested | None:
    """For each token, what a classifier of words says of its whole sentence or reply. None if too few are labelled."""
    firsts, (wrong, known) = first_rows(units), table.labels_of(units)
    folds = Folds(wrong[known], table.folds[table.reply[firsts[known]]])
    if folds.skip_reason("wrong", "right"):
        return None
    texts = [table.text(first, last) for first, last in zip(firsts[known], last_rows(units)[known], strict=True)]
    questions = [table.items[reply].text for reply in table.reply[firsts[known]]]
    scores = np.zeros((FOLDS, len(firsts)), dtype=np.float32)
    scores[:, known] = text_scores(folds, texts, questions)
    return np.repeat(scores, np.diff(firsts, append=len(units)), axis=1)


def _novelty(table: TokenTable) -> np.ndarray:
    """For each token, whether the prompt lacks its word, and the runs of two and three words that end there.

    Beside those is the share of such new words in its sentence.
    """
    new = np.zeros((len(table), 3), dtype=np.float32)
    for first, last in zip(first_rows(table.reply), last_rows(table.reply), strict=True):
        item = table.items[table.reply[first]]
        given = _WORD.findall(" ".join([item.context or "", *(t["content"] for t in item.history), item.text]).lower())
        runs = {tuple(given[i : i + n]) for n in (1, 2, 3) for i in range(len(given))}
        matches = list(_WORD.finditer(item.response or ""))
        said, by_character = [match[0].lower() for match in matches], np.zeros((len(item.response or "") + 1, 3))
        for i, match in enumerate(matches):
            by_character[slice(*match.span())] = [tuple(said[max(i + 1 - n, 0) : i + 1]) not in runs for n in (1, 2, 3)]
        new[first : last + 1] = by_character[table.ranges[first : last + 1, 0]]
    share = np.bincount(table.sentence, new[:, 0]) / np.bincount(table.sentence)
    return np.column_stack([new, share[table.sentence]])
