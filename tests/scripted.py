"""Models whose replies a function writes. The real decode loop and batching run around it.

`script(chat)` gives the next line of the reply, or a dict of such lines with their probabilities. A line that does not
end in a line break ends the reply. `doubt(chat)` is what activations hold along `SIGNAL`, beside noise.
"""

import math
import zlib
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

import metaprobe as mp
from metaprobe.engine.forward import Pass, Runner
from metaprobe.engine.route import Route
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.sites import ModelLayout
from tests import tiny

SIGNAL = torch.eye(tiny.WIDTH)[0]
_EOS, _FLOOR = 1, -25.0


def luck(*key):
    """A number from 0 to 1 that depends on the key alone."""
    return _uniform(zlib.crc32(repr(key).encode()))


@lru_cache(maxsize=2**16)
def _uniform(seed):
    return np.random.default_rng(seed).random()


@lru_cache(maxsize=2**16)
def _noise(seed):
    return np.random.default_rng(seed).normal(0, 0.3, tiny.WIDTH)


def odds(logit, yes, no):
    p = 1 / (1 + math.exp(-max(min(logit, 12), -12)))
    return {yes: p, no: 1 - p}


class Chat(NamedTuple):
    system: str
    turns: tuple[str, ...]  # the user's and the assistant's in turn, ending with the user's
    said: str  # the reply so far
    edits: tuple[tuple[str, float], ...] = ()  # for each edited token, the text up to it and the push along SIGNAL

    @property
    def last(self):
        return self.turns[-1]

    def push(self, *endings):
        """The sum of the edits at tokens where the text ends in one of these."""
        return sum(amount for text, amount in self.edits if text.endswith(endings))


@cache
def _bytes():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = tiny.tokenizer().get_vocab()
    ids = {byte: vocabulary[char] for byte, char in bytes_to_unicode().items()}
    return ids, {i: chr(byte) for byte, i in ids.items()} | {0: "\1", _EOS: "\0"}


def _text(ids):
    return "".join(map(_bytes()[1].__getitem__, ids))


def _chat(text):
    """The system line and the turns; None for plain text."""
    *messages, reply = text[1:].split("\0")
    system = "".join(m.removeprefix("[system]") for m in messages if m.startswith("[system]"))
    turns = tuple(m.partition("]")[2] for m in messages if not m.startswith("[system]"))
    return (system, turns) if reply.startswith("[assistant]") else None


class _Runner(Runner):
    def __init__(self, owner, job, rows):
        super().__init__(owner.layout, job, rows)
        self.owner, self.texts = owner, [_text(row.ids) for row in rows]
        self.chats = [_chat(text) for text in self.texts]
        self.opened = [text.rfind("[assistant]") + len("[assistant]") for text in self.texts]

    def step(self, feeds, taps, reads):
        for r, tokens in feeds.items():
            start, self.lengths[r] = self.lengths[r], self.lengths[r] + len(tokens)
            if self.lengths[r] > len(self.rows[r].ids):
                self.texts[r] = self.texts[r][:start] + _text(tokens)
        states = torch.tensor(np.array([self._state(r, p) for r, p in taps]), dtype=torch.float32)
        logits = np.full((len(reads), 258), _FLOOR, dtype=np.float32)
        for i, (r, p) in enumerate(reads):
            for token, mass in (self.owner.following(self._chat(r, p)) if self.chats[r] else {_EOS: 1}).items():
                logits[i, token] = max(math.log(mass), _FLOOR)
        states = [states] * len(self.job.layers) if taps else []
        return Pass(states, iter([torch.from_numpy(logits)]), np.arange(len(reads)))

    def _chat(self, r, position):
        text, edits = self.texts[r], self.rows[r].edits
        pushes = [(text[: p + 1], float(e.change.add.numpy()[0])) for e in edits for p in e.within(0, position + 1)]
        return Chat(*self.chats[r], text[self.opened[r] : position + 1], tuple(pushes))

    def _state(self, r, position):
        state = _noise(zlib.crc32(self.texts[r][: position + 1].encode())).copy()
        state[0] += self.owner.doubt(self._chat(r, position)) if self.chats[r] else 0
        return state


class _Scripted(Scheduler):
    route = Route("shared", None, token_bytes=512)

    def __init__(self, script, doubt):
        module = tiny.build(max_position_embeddings=8192)
        super().__init__(ModelLayout(module), share=True, cache=False, distributed=False, progress=False)
        self.doubt, self.lines = doubt, lru_cache(maxsize=2**16)(script)

    def runner(self, job, rows, route, opening=None, past=None):
        return _Runner(self, job, rows)

    def following(self, chat):
        """The next byte's distribution, from the lines that agree with this one. If none does, ask later in it."""
        system, turns, said, edits = chat
        for start in range(said.rfind("\n") + 1, len(said) + 1):
            lines = self.lines(Chat(system, turns, said[:start], edits))
            begun, masses = said[start:], {}
            for line, mass in ({lines: 1.0} if isinstance(lines, str) else lines).items():
                if line.startswith(begun) and mass > 0:
                    token = _bytes()[0][ord(line[len(begun)])] if len(line) > len(begun) else _EOS
                    masses[token] = masses.get(token, 0.0) + mass
            if masses:
                return masses
        return {_EOS: 1.0}


def scripted(script, doubt=lambda chat: 0.0, name="scripted", template=tiny.TEMPLATE):
    return mp.Model(_Scripted(script, doubt), tiny.tokenizer(template), name, None)
