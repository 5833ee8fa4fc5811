from types import SimpleNamespace

from metaprobe.sae import corpus
from tests.engine.test_tokens import sentencepiece


def test_written_text_keeps_the_space_after_its_opening(monkeypatch):
    model = sentencepiece(None, legacy=False)
    reply = SimpleNamespace(token_ids=model.tokenizer.convert_tokens_to_ids(["▁True"] * 8), text="True True")
    monkeypatch.setattr(model, "generate", lambda openings, *_, **__: [reply] * len(openings))
    assert "The river" + " True" * 8 in corpus.passages(model, None, 64, seed=0)
