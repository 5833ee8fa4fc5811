"""Models whose replies a function writes. The real decode loop runs around it.

`script(chat)` gives the next line of the reply, or a dict of such lines with their probabilities. A line that does not
end in a line break ends the reply. `doubt(chat)` is what activations hold along `SIGNAL`, beside noise.
With `bypass` they hold it a second time, as a product of two features, and a script feels edits of that product alone.
With `plain` they hold it in text that is no conversation, too.
"""

import math
import zlib
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

import metaprobe as mp
from metaprobe.engine.batching import Batch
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
    read: str = ""  # for `doubt`, all the text up to the token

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


@cache
def _letters():
    return np.array([ord(_bytes()[1][i]) for i in range(258)], dtype=np.uint8)


def _text(ids):
    return _letters()[np.array(ids)].tobytes().decode("latin-1")


def _render(messages, add_generation_prompt, **_):
    """`tiny.TEMPLATE`, in a tenth of the time that Jinja takes."""
    return "<s>" + "".join(f"[{m['role']}]{m['content']}</s>" for m in messages) + "[assistant]" * add_generation_prompt


@lru_cache(maxsize=2**12)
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
        self.edited, self.pushes = any(row.edits for row in rows), {}
        self.opened = [text.rfind("[assistant]") + len("[assistant]") for text in self.texts]
        self.chats = [_chat(text[:start]) for text, start in zip(self.texts, self.opened, strict=True)]

    def step(self, feeds, taps, reads):
        for r, tokens in feeds.items():
            start, self.lengths[r] = self.lengths[r], self.lengths[r] + len(tokens)
            if self.lengths[r] > len(self.rows[r].ids):
                self.texts[r] = self.texts[r][:start] + _text(tokens)
        states = [
            torch.tensor(np.array([self._state(r, p, layer) for r, p in taps]), dtype=torch.float32)
            for layer in (self.job.layers if self.edited else self.job.layers[:1])
            if taps
        ]
        logits = np.full((len(reads), 258), _FLOOR, dtype=np.float32)
        for i, (r, p) in enumerate(reads):
            for token, mass in (self.owner.following(self._chat(r, p)) if self.chats[r] else {_EOS: 1}).items():
                logits[i, token] = max(math.log(mass), _FLOOR)
        states *= 1 if self.edited else len(self.job.layers)
        return Pass(states, iter([torch.from_numpy(logits)]), np.arange(len(reads)))

    def _chat(self, r, position):
        text, edits = self.texts[r], self.rows[r].edits
        edited = edits and sorted({p for edit in edits for p in edit.within(0, position + 1)})
        pushes = tuple((text[: p + 1], self._push(r, p)) for p in edited)
        return Chat(*self.chats[r], text[self.opened[r] : position + 1], pushes)

    def _push(self, r, position):
        key = (self.texts[r][: position + 1], *(edit.key for edit in self.rows[r].edits))
        if key not in self.pushes:
            before, after = (self._state(r, position, layer) for layer in (-1, tiny.DEPTH))
            felt = (lambda x: x[1] * x[2]) if self.owner.bypass else (lambda x: x[0])
            self.pushes[key] = float(felt(after) - felt(before))
        return self.pushes[key]

    def _state(self, r, position, layer):
        """With the edits up to that layer."""
        read = self.texts[r][: position + 1]
        state = _noise(zlib.crc32(read.encode())).copy()
        chat = (
            Chat(*self.chats[r], read[self.opened[r] :], read=read) if self.chats[r] else Chat("", ("",), "", read=read)
        )
        doubt = self.owner.doubt(chat) if self.chats[r] or self.owner.plain else 0
        state[0] += doubt
        if self.owner.bypass:
            state[1:3] = np.sign(state[1]) * np.array([1, doubt])
        for edit in sorted(self.rows[r].edits, key=lambda edit: edit.layer):
            if edit.layer <= layer and edit.within(position, position + 1):
                state = edit.change(torch.from_numpy(state)[None])[0].numpy()
        return state


class _Scripted(Scheduler):
    route = Route("shared", None, token_bytes=512)

    def __init__(self, script, doubt, bypass, plain):
        module = tiny.build(max_position_embeddings=8192)
        super().__init__(ModelLayout(module), share=True, cache=False, distributed=False, progress=False)
        self.doubt, self.lines = doubt, lru_cache(maxsize=2**16)(script)
        self.bypass, self.plain = bypass, plain

    def runner(self, job, rows, route, opening=None, past=None):
        return _Runner(self, job, rows)

    def plan(self, job, rows, chosen, most_rows):
        """No work is shared among rows here, so they need no sorting."""
        size, chosen = most_rows or 512, list(chosen)
        return rows, [Batch(chosen[i : i + size], 1, self.route) for i in range(0, len(chosen), size)]

    def following(self, chat):
        """The next byte's distribution, from the lines that agree with this one. If none does, ask later in it."""
        system, turns, said, edits, _ = chat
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


def scripted(script, doubt=lambda chat: 0.0, name="scripted", template=tiny.TEMPLATE, bypass=False, plain=False):
    tokenizer = tiny.tokenizer(template)
    if template == tiny.TEMPLATE:
        tokenizer.apply_chat_template = _render
    return mp.Model(_Scripted(script, doubt, bypass, plain), tokenizer, name, None)
