"""Ferrando et al.'s setting: Gemma Scope's SAEs on Gemma 2 2B, and their latents carried to the chat model.

Not run at full size: the tests run it on a tiny stand-in. It needs a GPU, and HF_TOKEN for the gated models.
"""

import argparse

import metaprobe as mp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "entities", nargs="*", default=["entities"], help="Entity tables, such as the paper's from Wikidata."
)
parser.add_argument("--model", default="google/gemma-2-2b")
parser.add_argument("--chat-model", default="google/gemma-2-2b-it")
parser.add_argument("--layers", type=int, nargs="+", default=list(range(5, 20, 2)))
parser.add_argument("--corpus", help="Ordinary text. The paper used the Pile.")
parser.add_argument("--limit", type=int)
parser.add_argument("--out", default="runs/gemma-scope")
flags = parser.parse_args()

mp.features(
    flags.model,
    flags.entities[0] if len(flags.entities) == 1 else flags.entities,
    sae="gemma-scope-2b-pt-res-canonical:layer_{layer}/width_16k/canonical",
    layers=flags.layers,
    corpus=flags.corpus,
    chat_model=flags.chat_model,
    doses=[0.25, 0.5, 1, 2],
    n_items=100,
    limit=flags.limit,
    out=flags.out,
).print()
