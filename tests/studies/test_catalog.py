"""What holds for every study, on models that cannot do the task."""

import json

import pytest

import metaprobe as mp
from metaprobe.studies.catalog import STUDIES
from tests import tiny
from tests.cli.test_audit import run
from tests.scripted import scripted

NAMES = list(STUDIES.summaries())
HOPELESS = {
    "babbler": lambda: mp.load(tiny.build(max_position_embeddings=4096), tiny.tokenizer(None), progress=False),
    "refuser": lambda: scripted(lambda chat: "I don't know"),
    "mute": lambda: scripted(lambda chat: ""),
    "parrot": lambda: scripted(lambda chat: "7 + 1 = 8\n" if not chat.said else "50% accept, so 8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HOPELESS)
@pytest.mark.parametrize("name", NAMES)
def test_it_finishes_claims_nothing_and_saves(name, kind, tmp_path, no_figures):
    result = mp.study(name, HOPELESS[kind](), limit=6, out=tmp_path / "run")
    assert result.headline and set(result.headline) <= set(STUDIES.module(name).CHECKS)
    assert "supported" not in {result[check].verdict for check in result.headline}
    assert all(e.reason for e in result.findings.values() if e.value is None)
    assert "nan" not in json.dumps([result.summary, [s.text for s in result.sections]])
    assert mp.load_result(tmp_path / "run").findings == result.findings


def test_the_command_lists_the_studies_and_each_ones_flags(capsys):
    code, listed, _ = run(capsys, "study")
    assert not code and all(f"  {name} " in listed for name in NAMES)
    assert "--larger-model" in run(capsys, "study", "strategy", "--help")[1]
