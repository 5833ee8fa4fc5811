"""A model that writes what a test tells it to, token for token, under any tokenizer."""

import torch
import transformers

import metaprobe as mp
from tests import tiny


class Reciter(transformers.LlamaForCausalLM):
    """After each cue in `lines` it writes that line, going by the longest match."""

    def forward(self, input_ids, attention_mask=None, logits_to_keep=0, **_):
        output = super().forward(input_ids, use_cache=False)
        logits = torch.full_like(output.logits, -20.0)
        for row, ids in enumerate(input_ids.tolist()):
            for position in range(len(ids) - (logits_to_keep or len(ids)), len(ids)):
                logits[row, position, self._next(tuple(ids[: position + 1]))] = 0
        output.logits = logits[:, -logits_to_keep:]
        return output

    def _next(self, ids):
        heads = ((cue + line[:n], token) for cue, line in self.lines.items() for n, token in enumerate(line))
        fitting = [(len(head), token) for head, token in heads if ids[len(ids) - len(head) :] == head]
        return max(fitting)[1]


def reciting(tokens, lines, eos=1, **options):
    """`lines` maps texts or ids to those that it writes after them, and else it writes "x"."""

    def ids(text):
        return tuple(tokens(text, add_special_tokens=False).input_ids if isinstance(text, str) else text)

    made = tiny.build(
        vocab_size=max(len(tokens), 258), num_hidden_layers=1, max_position_embeddings=8192, eos_token_id=eos
    )
    made.__class__, made.lines = Reciter, {(): ids("x")[-1:]} | {ids(cue): ids(line) for cue, line in lines.items()}
    return mp.load(made, tokens, share=False, cache=False, progress=False, **options)
