"""A model that writes what a test tells it to, token for token, under any tokenizer."""

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

import metaprobe as mp
from metaprobe.monitor.policy import Policy
from metaprobe.probes.probe import Detector
from tests import tiny


class Reciter(transformers.LlamaForCausalLM):
    """`following` maps runs of tokens to the next. The longest run that ends the text so far decides."""

    def forward(self, input_ids, **_):
        self.model(input_ids, use_cache=False)  # for its activations
        tokens = torch.tensor([self._predictions(tuple(ids)) for ids in input_ids.tolist()])
        return CausalLMOutputWithPast(logits=20.0 * torch.nn.functional.one_hot(tokens, self.config.vocab_size))

    def _predictions(self, ids):
        known = self.seen.get(ids[:-1], [])
        ends = range(len(known) + 1, len(ids) + 1)
        self.seen[ids] = [*known, *(self._next(ids[:end]) for end in ends)]
        return self.seen[ids]

    def _next(self, ids):
        return next(self.following[run] for n in self.lengths if (run := ids[max(len(ids) - n, 0) :]) in self.following)


def reciting(tokens, lines, **options):
    """`lines` maps each cue to the text that the model writes after it. With no cue it writes "x"."""

    def ids(text):
        return tuple(tokens(text, add_special_tokens=False).input_ids)

    module = tiny.build(vocab_size=len(tokens), num_hidden_layers=1, max_position_embeddings=8192)
    module.__class__, module.seen, module.following = Reciter, {}, {(): ids("x")[0]}
    for cue, line in ((ids(cue), ids(line)) for cue, line in lines.items()):
        module.following |= {cue + line[:n]: token for n, token in enumerate(line)}
    module.lengths = sorted(set(map(len, module.following)), reverse=True)
    return mp.load(module, tokens, share=False, cache=False, progress=False, **options)


def monitor_of(model, **policy):
    """It gives every answer an even chance of error."""
    detector = Detector(
        torch.zeros(tiny.WIDTH, dtype=torch.float64), 0.0, 0, "response", "resid_post", {}, width=tiny.WIDTH
    )
    return mp.Monitor(model, detector, Policy(0.4, **policy), mp.Preset(max_new_tokens=model.room(16)), "questions")
