"""The benchmark's prompts, clock and memory gauge."""

import argparse
import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import metaprobe as mp
from metaprobe.engine import kernels
from metaprobe.grading.behaviors import choose_preset

_7B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
# Qwen3.5-0.8B at half its width and two thirds of its depth. Its heads keep their size, and so its states their share.
_HYBRID = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "tie_word_embeddings": True}
_HYBRID_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8}
_CONFIGS = {
    "7b": ("llama", _7B | {"num_key_value_heads": 8, "max_position_embeddings": 8192}),
    "hybrid": ("qwen3_5_text", _HYBRID | _HYBRID_HEADS | {"linear_num_value_heads": 8, "head_dim": 256}),
}
SHAPES = ["7b"]


def random_model(shape: str, tokenizer: Any, device: str) -> Any:
    kind, sizes = _CONFIGS[shape]
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    return mp.load(module, tokenizer, cache=False, progress=False)


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model laid out as Llama")
    made.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N or mps")
    made.add_argument("--size", type=float, default=1.0, help="multiplies the numbers of prompts and arms")
    return made


def questions(n: int, demonstrations: bool) -> list[Any]:
    """The audit's own prompts, or the same questions under the chat template's default system line."""
    task = mp.read_task("facts")
    preset = choose_preset(task, "refusal", None, None) if demonstrations else mp.Preset()
    return [preset.content(item.text, chat=True) for item in task.items[:n]]


def chat_statements(n: int) -> list[Any]:
    return [[{"role": "user", "content": item.text}] for item in mp.read_task("statements").items[:n]]


def unshared_statements(n: int, tokenizer: Any) -> list[str]:
    """The bundled statements mostly open alike. Led by their subjects, no two of these have one first token."""
    texts = [f"{item.subject}: {item.text}" for item in mp.read_task("statements")]
    return list({tokenizer.tokenize(text)[0]: text for text in texts}.values())[:n]


def passage(length: int, tokenizer: Any) -> str:
    """The bundled statements, one after another, up to so many tokens."""
    ids = tokenizer(" ".join(item.text for item in mp.read_task("statements").items[:length])).input_ids
    return tokenizer.decode(ids[:length], skip_special_tokens=True)


def directions(model: Any, prompts: list[Any], layer: int, at: int, n: int) -> torch.Tensor:
    """Random vectors, twice as long as the activation that they are added to, so that replies change."""
    norm = model.capture(prompts[:4], layer, at).norm(dim=-1).mean()
    vectors = torch.randn(n, model.width, generator=torch.Generator().manual_seed(0))
    return 2 * norm * torch.nn.functional.normalize(vectors, dim=1)


def resident(field: str) -> float | None:
    """Bytes of this process's `VmRSS` (now) or `VmHWM` (peak), on Linux."""
    with suppress(OSError):
        return 1024 * float(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return None


@dataclass
class Measured:
    value: Any
    seconds: float
    memory: float | None  # the peak, in bytes above what was held at the start


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def measure(work: Callable[[], Any], device: torch.device) -> Measured:
    gc.collect()
    before = None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    elif device.type == "cpu":
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or this work would reuse what the last one freed, unseen
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident("VmRSS")
    values = []
    taken = seconds(lambda: values.append(work()), device)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")
    return Measured(values[0], taken, None if before is None or peak is None else peak - before)


@contextmanager
def default_kernel() -> Iterator[None]:
    """metaprobe multiplies as the peers do, and as it does on processors other than AMD's."""
    # Torch's own switch would also slow a hybrid's convolutions, which use oneDNN on every processor.
    with patch.object(kernels, "prefers_onednn", lambda: False):
        yield


def product_rates(module: Any) -> list[float]:
    """FLOP/s of each of several large float32 products, with the kernel that metaprobe would use now."""
    n, times = 2048 if module.device.type == "cpu" else 8192, []
    x = torch.randn(n, n, device=module.device)
    with kernels.fastest_products(module):
        for _ in range(10):
            start = time.perf_counter()
            float(torch.nn.functional.linear(x, x, None)[0, 0])
            times.append(time.perf_counter() - start)
    return [2 * n**3 / taken for taken in times]
