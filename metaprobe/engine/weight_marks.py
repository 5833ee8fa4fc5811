"""What is kept of a model's weights to know them again, in the same precision or another.

No name of a tensor enters, since wrappers and library versions rename them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from metaprobe.engine.checksums import checksum, digest, held, present
from metaprobe.engine.quantize import describe_quantization
from metaprobe.engine.sites import ModelLayout, inference

Likeness = Literal["same", "precision", "rounding", "other"]
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_RUN, _RUNS = 32, 4096  # quantisers give one scale to at least so many neighbours in a row; how many runs are kept
_LOUD = 256.0  # an input at which a layer's bias does not swamp its weights
_KEPT = 16
_MARKED: dict[str, "WeightMarks"] = {}  # the latest, by the checksums of the weights as they are stored


@dataclass(frozen=True)
class WeightMarks:
    """Checksums of the weights as stored and as rounded, and a sample of their values."""

    dtype: str
    quantization: str | None
    form: str  # of how they are stored
    stored: str
    rounded: dict[str, str]  # of all of them, by the 16-bit type that they were rounded to
    spared: dict[str, str]  # the same of those that quantisers leave alone: embeddings, norms, biases and adapters
    sample: Float[Tensor, "matrix row column"] = field(repr=False, compare=False)

    @property
    def precision(self) -> str:
        return f"{self.dtype} quantised by {self.quantization}" if self.quantization else self.dtype

    @property
    def is_whole(self) -> bool:
        """Whether marks that were read from a file can be compared."""
        sampled = isinstance(self.sample, Tensor) and self.sample.ndim == 3
        return sampled and self.rounded.keys() == self.spared.keys() == _HALVES.keys()


def mark_weights(layout: ModelLayout) -> WeightMarks:
    """Every weight is read once, since nothing else shows an edit through `.data`. The rest is done if one changed."""
    layers = list(_layers(layout))
    kinds, sums, packed = set[str](), list[tuple[int, str]](), set[nn.Module]()
    for block, layer, _ in layers:
        with present(layer):
            own = [tensor for _, tensor in _weights(layer)]
            sums += [(block, f"{tensor.dtype} {checksum(tensor)}") for tensor in own]
        kinds |= {str(tensor.dtype) for tensor in own}
        if hasattr(layer, "in_features") and not all(map(_is_float, own)):
            packed.add(layer)
            # A quantiser may round and pack differently on another kind of device.
            kinds |= {f"{layout.device.type} {tensor.dtype} {tuple(tensor.shape)}" for tensor in own}
    scaling, about = _adapter_scales(layers), describe_quantization(layout.module)
    form, stored = digest(sorted(kinds), about), _combined(sums, scaling)
    if (marks := _MARKED.pop(form + stored, None)) is None:
        dtype = str(layout.module.dtype).removeprefix("torch.")
        rounded, spared = _rounded(layers, scaling)
        sample = _sample([layer for _, layer, _ in layers], packed, layout)
        marks = WeightMarks(dtype, about.get("quantization"), form, stored, rounded, spared, sample)
    _MARKED[form + stored] = marks
    if len(_MARKED) > _KEPT:
        del _MARKED[next(iter(_MARKED))]
    return marks


def likeness(a: WeightMarks, b: WeightMarks) -> Likeness:
    """Gives "precision" if every weight is the same once rounded, and "rounding" if only a sample says so."""
    if a.form == b.form:
        return "same" if a.stored == b.stored else "other"
    quantised = bool(a.quantization or b.quantization)
    first, second = (a.spared, b.spared) if quantised else (a.rounded, b.rounded)
    agree = any(first[half] == second[half] for half in _HALVES)
    if agree and not quantised:
        return "precision"
    # Neither 16-bit rounding of a float32 checkpoint can be worked out from the other.
    unknown = {a.dtype, b.dtype} == set(_HALVES)
    return "rounding" if (agree or unknown) and _could_be_rounded(a.sample, b.sample) else "other"


def _could_be_rounded(a: Tensor, b: Tensor) -> bool:
    """Rounding, however coarse, never reverses the order of weights that share a scale. Training does."""
    if a.shape != b.shape:
        return False
    for x, y in zip(a.float(), b.float(), strict=True):
        reversed_order = (x[:, :, None] < x[:, None]) & (y[:, :, None] > y[:, None])
        if reversed_order.any() or abs(x.norm() - y.norm()) > 0.25 * x.norm():
            return False
    return True


def _weights(layer: nn.Module) -> list[tuple[str, Tensor]]:
    """A bias of zeros is no bias: TransformerLens adds one to the head."""
    return [(name, tensor) for name, tensor in held(layer) if name != "bias" or tensor.any()]


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _layers(layout: ModelLayout) -> Iterator[tuple[int, Any, bool]]:
    """Each module in use, after the number of its block or -1, and whether it is part of an adapter."""
    numbers = {block: number for number, block in enumerate(layout.blocks)}

    def walk(layer: Any, block: int, adapter: bool) -> Iterator[tuple[int, Any, bool]]:
        block = numbers.get(layer, block)
        yield block, layer, adapter
        slots = layer.adapter_layer_names if "_active_adapter" in vars(layer) else ()
        for name, child in layer.named_children():
            if name not in slots:
                yield from walk(child, block, adapter)
                continue
            for entry in (child[key] for key in _active(layer) if key in child):
                yield from walk(entry if isinstance(entry, nn.Module) else nn.ParameterList([entry]), block, True)

    return walk(layout.module, -1, False)


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _adapter_scales(layers: list[tuple[int, Any, bool]]) -> list[float]:
    tuned = (layer for _, layer, _ in layers if "_active_adapter" in vars(layer) and "scaling" in vars(layer))
    return [float(layer.scaling[key]) for layer in tuned for key in _active(layer) if key in layer.scaling]


def _combined(sums: list[tuple[int, str]], scaling: list[float]) -> str:
    """Outside the blocks a tensor counts once, since a tied head may or may not be a copy of the embeddings."""
    inside = [entry for entry in sums if entry[0] >= 0]
    return digest(sorted(inside), sorted(set(sums) - set(inside)), scaling)


def _rounded(layers: list[tuple[int, Any, bool]], scaling: list[float]) -> list[dict[str, str]]:
    every, spared = ({half: list[tuple[int, str]]() for half in _HALVES} for _ in range(2))
    for block, layer, adapter in layers:
        with present(layer):
            own = _weights(layer)
            is_matrix = hasattr(layer, "in_features") or any(tensor.ndim > 1 for _, tensor in own)
            for name, tensor in own:
                is_spared = adapter or name == "bias" or isinstance(layer, nn.Embedding) or not is_matrix
                for half, dtype in _HALVES.items():
                    entry = (block, checksum(tensor, dtype if _is_float(tensor) else None))
                    every[half].append(entry)
                    spared[half] += [entry] * is_spared
    return [{half: _combined(entries, scaling) for half, entries in group.items()} for group in (every, spared)]


def _sample(layers: list[Any], packed: set[nn.Module], layout: ModelLayout) -> Float[Tensor, "matrix row column"]:
    """Runs of neighbours, from rows spread over each matrix."""
    matrices = [m for m in layers if m in packed or getattr(m._parameters.get("weight"), "ndim", 0) == 2]
    rows = min(-(-_RUNS // len(matrices)), layout.width)
    sample = torch.zeros(len(matrices), rows, _RUN, dtype=torch.float16)
    for number, layer in enumerate(matrices):
        with present(layer), inference(layer):
            runs = _runs(layer, number, layer in packed, layout.module.dtype)
            sample[number, :, : runs.shape[1]] = runs[torch.arange(rows) * len(runs) // rows].to("cpu", torch.float16)
    return sample


def _runs(layer: Any, number: int, packed: bool, dtype: torch.dtype) -> Float[Tensor, "row column"]:
    """A run from the matrix's rows, which moves along with `number`. Codes are read by what the layer computes."""
    weight = None if packed else layer.weight.T if type(layer).__name__ == "Conv1D" else layer.weight
    width = layer.in_features if weight is None else weight.shape[1]
    start = _RUN * (number % max(width // _RUN, 1))
    step = _RUN // math.gcd(width, _RUN)  # a scale may run on over a row's end, and so change within the other rows
    if weight is not None:
        return weight[::step, start : start + _RUN]  # type: ignore[no-any-return]
    inputs = torch.zeros(1, min(_RUN, width) + 1, width)  # the last token gives the bias
    inputs[0, :-1, start : start + _RUN] = _LOUD * torch.eye(min(_RUN, width))
    inputs = inputs.to(next(held(layer))[1].device, dtype)
    # Where only the weight was replaced, the layer may do more than multiply, as a router does.
    in_weight = hasattr(layer._parameters.get("weight"), "__tensor_flatten__")
    outputs: Tensor = (nn.functional.linear(inputs, layer.weight) if in_weight else layer.forward(inputs))[0].float()
    return (outputs[:-1] - outputs[-1]).T[::step] / _LOUD
