"""Which changes of a real model its fingerprint takes for the same model, as docs/identity.md reports them."""

import copy
import tempfile

import torch

import metaprobe as mp
from metaprobe.engine.fingerprint import compare, fingerprint

NAME, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
WAYS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantize": "int8"},
    "nf4": {"quantize": "nf4"},
}
SIZES = (1e-4, 1e-3, 3e-3, 1e-2)


def merged(module: torch.nn.Module, size: float) -> torch.nn.Module:
    """A copy with a random update of rank 8 in each query and value matrix, of this share of the matrix's norm."""
    module = copy.deepcopy(module)
    for name, weight in module.named_parameters():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            update = torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
            weight.data += size * weight.data.norm() / update.norm() * update
    return module


def main() -> None:
    torch.manual_seed(0)
    model = mp.load(NAME, device="cpu")
    kept = fingerprint(model)

    def print_row(label: str, source: str) -> None:
        loaded = (mp.load(source, model.tokenizer, device="cpu", **options) for options in WAYS.values())
        found = (next(iter(compare("It", NAME, kept, other).differences), "same") for other in loaded)
        print("|", label, "|", " | ".join(found), "|", flush=True)

    print("| |", " | ".join(WAYS), "|\n" + "|---" * (1 + len(WAYS)) + "|")
    print_row("itself", NAME)
    print_row(BASE, BASE)
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            merged(model.module, size).save_pretrained(folder)
            print_row(f"a merged update of {size:.2%}", folder)


if __name__ == "__main__":
    main()
