"""Estimates of time, on a clock that each forward pass moves by a known amount."""

from types import SimpleNamespace

import pytest

import metaprobe as mp
from metaprobe.engine import progress, schedule, throughput
from tests import tiny

PROMPTS = [f"{i:03} is a number" for i in range(200)]


def timed(monkeypatch, a_token, a_pass):
    """A model, its clock, and each estimate with whether it was given as a bound."""
    model, clock, estimates = mp.load(tiny.build(hidden_size=128), tiny.tokenizer()), SimpleNamespace(now=0.0), []
    embed, bar = model.module.get_input_embeddings().forward, progress.bar

    def forward(ids):
        clock.now += a_pass + a_token * ids.numel()
        return embed(ids)

    model.describe()
    model.module.get_input_embeddings().forward = forward
    for module in (schedule, throughput):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(progress, "bar", lambda *given: estimates.append((given[2], given[4])) or bar("", 1, 0))
    return model, clock, estimates


@pytest.mark.parametrize(("a_token", "a_pass"), [(0.01, 0.1), (1e-4, 1.0)], ids=["as a CPU", "as a GPU"])
def test_an_estimate_follows_the_machine(a_token, a_pass, monkeypatch):
    model, clock, estimates = timed(monkeypatch, a_token, a_pass)
    model.seconds(1000)  # its trial
    for work in (lambda: model.logits(PROMPTS), lambda: model.generate(PROMPTS[:20], 40, stop_ids=[])):
        start = clock.now
        work()
        assert estimates[-1] == (pytest.approx(clock.now - start, rel=0.35), False)


def test_replies_are_taken_to_reach_their_cap_until_some_have_been_seen(monkeypatch):
    model, clock, estimates = timed(monkeypatch, 0.01, 0.1)
    for prompts in (PROMPTS[:100], PROMPTS[100:]):
        start = clock.now
        model.generate(prompts, 60, stop_ids=range(0, 258, 4))
    (bound, is_bound), second = estimates
    assert is_bound and bound > 2 * (clock.now - start)
    assert second == (pytest.approx(clock.now - start, rel=0.3), False)
