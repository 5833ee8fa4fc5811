"""The text-only classifier: what the words give away, with no access to the model."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

from metaprobe.probes.crossfit import Folds, Nested


def text_scores(folds: Folds, *fields: Sequence[str]) -> Nested:
    """Logistic regression on the words and character n-grams of each field, such as question and reply."""
    counters = (
        CountVectorizer(token_pattern=r"\w+|\W"),
        CountVectorizer(analyzer="char_wb", ngram_range=(2, 4)),
    )
    # The marks keep a field of empty texts from having no vocabulary.
    blocks = [counter.fit_transform([f"^{text}$" for text in texts]) for texts in fields for counter in counters]

    def scorer(train: np.ndarray) -> np.ndarray:
        seen = [block[:, block[train].getnnz(axis=0) > 0] for block in blocks]
        x = sparse.hstack([TfidfTransformer(sublinear_tf=True).fit(b[train]).transform(b) for b in seen], format="csr")
        fitted = LogisticRegression(solver="liblinear", dual=True, random_state=0).fit(x[train], folds.labels[train])
        scores = fitted.decision_function(x)
        return np.asarray(scores - scores[train].mean())

    return folds.standardised(folds.fit(scorer))
