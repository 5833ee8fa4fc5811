"""How far the shared path is from the plain one, in float32 and bfloat16, beside what bfloat16 itself costs.

Usage: python experiments/benchmark_precision.py [--size 0.25]
"""

from typing import Any

import benchmark_tools as tools
import torch
from benchmark_peers import AT, NEW_TOKENS

import metaprobe as mp

PAIRS = [
    (("float32", "shared"), ("float32", "plain")),
    (("bfloat16", "shared"), ("bfloat16", "plain")),
    (("bfloat16", "shared"), ("float32", "plain")),
    (("bfloat16", "plain"), ("float32", "plain")),
]


def main() -> None:
    flags = tools.parser(__doc__).parse_args()
    prompts, arms = tools.questions(max(2, round(32 * flags.size)), demonstrations=False), None
    found: dict[tuple[str, str], Any] = {}
    for dtype, path in sorted({side for pair in PAIRS for side in pair}, reverse=True):
        model = mp.load(flags.model, device=flags.device, dtype=dtype, share=path == "shared", progress=False)
        assert model.describe()["engine"].startswith(path)
        layer = model.n_layers // 2
        arms = arms or [[], *([mp.Steer(v, layer, AT)] for v in tools.directions(model, prompts, layer, AT, 2))]
        replies = [reply.token_ids for arm in model.sweep(prompts, arms, NEW_TOKENS) for reply in arm]
        found[dtype, path] = model.capture(prompts), model.logits(prompts).softmax(-1), replies

    print(f"{len(prompts)} prompts. Activations: the last token's at every layer, error over norm.")
    for one, other in PAIRS:
        (x, p, said), (y, q, reference) = found[one], found[other]
        error, distance = (x - y).norm(dim=-1) / y.norm(dim=-1), (p - q).abs().sum(-1) / 2
        differing = sum(a != b for a, b in zip(said, reference, strict=True))
        print(
            f"{' '.join(one):15} against {' '.join(other):14}: activations median {torch.median(error):.1e}, "
            f"most {error.max():.1e}; next-token total variation most {distance.max():.1e}; "
            f"{differing} of {len(said)} greedy replies differ"
        )


if __name__ == "__main__":
    main()
