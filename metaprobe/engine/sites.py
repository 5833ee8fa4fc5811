"""Where a model can be read and edited, found from its structure."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import combinations
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from metaprobe.errors import InputError

SITES = ("resid_pre", "attn_out", "mlp_out", "resid_post")


def stage(site: str, layer: int) -> int:
    """The last block boundary at or before a site: 2L enters block L, and 2L + 1 leaves it."""
    return 2 * layer + (site == "resid_post")


class ModelLayout:
    """A causal LM's blocks and sizes."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config()
        self.path, self.blocks = find_blocks(module)
        self.width: int = self.config.hidden_size
        limits = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.context: int | None = next((n for n in limits if isinstance(n, int) and n > 0), None)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device  # offloaded weights move on use

    @cached_property
    def block_weights(self) -> int:
        """Four-bit weights are stored two to a byte, and keep their true shape beside them."""
        return sum(math.prod((getattr(p, "quant_state", None) or p).shape) for p in self.blocks.parameters())

    @property
    def weight_bytes(self) -> int:
        return int(self.block_weights * self.module.dtype.itemsize)

    @cached_property
    def widest(self) -> int:
        """The most outputs of a linear layer in the blocks."""
        return max(4 * self.width, *(getattr(layer, "out_features", 0) for layer in self.blocks.modules()))

    def refusal(self, reason: str) -> InputError:
        """The error for an architecture that the engine cannot read or edit correctly."""
        return InputError(f"This {self.module.config.model_type} model is not supported: {reason}.")

    def layers(self, layers: int | Sequence[int] | None, site: str) -> tuple[int, ...]:
        """Checked layer numbers; None is all, and negative ones count from the end."""
        n = len(self.blocks)
        if site not in SITES:
            raise InputError(f"Unknown site {site!r}. Use one of: {', '.join(SITES)}.")
        asked: Any = range(n) if layers is None else [layers] if isinstance(layers, Integral) else layers
        if len(asked) == 0:
            raise InputError("Give at least one layer.")
        for layer in asked:
            if not isinstance(layer, Integral) or not -n <= int(layer) < n:
                raise InputError(f"Layer {layer!r} is out of range: this model has layers 0 to {n - 1}.")
        numbers = tuple(int(layer) % n for layer in asked)
        if site in ("attn_out", "mlp_out") and any(self.branches[layer] is None for layer in numbers):
            raise InputError(
                f"The site {site} is not available in this model: no two parts of a block sum to what the block adds "
                "to the residual stream. Use resid_pre or resid_post."
            )
        return numbers

    def branch(self, site: str, layer: int) -> nn.Module:
        pair = self.branches[layer]
        assert pair is not None, "layers() refuses such a site"
        return pair[site == "mlp_out"]

    @cached_property
    def branches(self) -> list[tuple[nn.Module, nn.Module] | None]:
        """For each block, the two parts whose outputs it adds to the residual stream, in the order they run.

        They are found by that sum, since names mislead: in Gemma they are the norms after attention and the MLP.
        """
        seen: list[list[tuple[nn.Module, Tensor]]] = [[] for _ in self.blocks]

        def keep(layer: int, part: nn.Module, x: Tensor) -> Tensor:
            if x.shape[-1] == self.width:
                seen[layer].append((part, x.reshape(-1, self.width)[-1].to("cpu", copy=True)))
            return x

        with Hooks() as hook, inference(self.module):
            for layer, block in enumerate(self.blocks):
                hook.before(block, partial(keep, layer, block))
                for part in (*block.children(), block):
                    hook.after(part, partial(keep, layer, part))
            self.module(input_ids=torch.arange(3, 7, device=self.device)[None], use_cache=False)
        return [_summands(outputs) for outputs in seen]


def _summands(seen: list[tuple[nn.Module, Tensor]]) -> tuple[nn.Module, nn.Module] | None:
    """Of a block's input, its parts' outputs and its output: the two parts that it added, if there are such."""
    (_, pre), *parts, (_, post) = seen

    def error(x: Tensor, y: Tensor) -> float:
        # The sum is repeated in the model's own dtype, in every order, so no allowance for its rounding is needed.
        # In bfloat16 that allowance would exceed all that a block adds.
        return min(float((total.float() - post).norm()) for total in (pre + x + y, pre + y + x, x + y + pre))

    once = [(part, x) for part, x in parts if sum(other is part for other, _ in parts) == 1]
    errors = [(error(x, y), (a, b)) for (a, x), (b, y) in combinations(once, 2)]
    least, pair = min(errors, key=lambda e: e[0], default=(float("inf"), None))
    return pair if least <= 4 * torch.finfo(torch.float32).eps * float(pre.norm() + post.norm()) else None


def find_blocks(module: Any) -> tuple[str, nn.ModuleList]:
    """The language model's largest list of as many modules as it has layers, and its dotted path."""
    text = module.config.get_text_config()
    towers = {type(getattr(module.config, name, None)) for name in module.config.sub_configs} - {type(text), type(None)}
    apart = tuple(f"{path}." for path, m in module.named_modules() if type(getattr(m, "config", None)) in towers)
    lists = [(n, m) for n, m in module.named_modules() if isinstance(m, nn.ModuleList) and not n.startswith(apart)]
    if depth := getattr(text, "num_hidden_layers", None):
        # In a decoder that was half of an encoder-decoder, that is the encoder's depth.
        depths = {depth, *(size for name, size in vars(text).items() if "layer" in name and type(size) is int)}
        lists = [(n, m) for n, m in lists if len(m) in depths]
    if not lists:
        raise InputError(f"This {module.config.model_type} model is not supported: it has no list of blocks.")
    return max(lists, key=lambda named: sum(p.numel() for p in named[1].parameters()))


class Hooks(ExitStack):
    """Registers functions of a module's hidden state, whether it travels alone, in a tuple or by keyword.

    No hook outlives the `with` block, however it ends.
    """

    def before(
        self,
        module: nn.Module,
        function: Callable[[Tensor], Tensor],
        others: Callable[[Any], Any] = lambda x: x,
        first: bool = False,
    ) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            rest = {k: function(v) if k == "hidden_states" else others(v) for k, v in kwargs.items()}
            return ((function(args[0]), *map(others, args[1:])) if args else ()), rest

        self.enter_context(module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True))

    def after(self, module: nn.Module, function: Callable[[Tensor], Tensor], first: bool = False) -> None:
        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return function(output)
            if isinstance(output, tuple | list) and isinstance(output[0], Tensor):
                return getattr(output, "_make", type(output))([function(output[0]), *output[1:]])
            return output

        self.enter_context(module.register_forward_hook(hook, prepend=first))


@contextmanager
def inference(module: nn.Module) -> Iterator[None]:
    """No dropout and no graph; each submodule gets its own mode back."""
    training = [m for m in module.modules() if m.training]
    try:
        for m in training:
            m.training = False
        with torch.no_grad():
            yield
    finally:
        for m in training:
            m.training = True


def foreign_hooks(module: nn.Module) -> tuple[int, ...]:
    """Ids of the forward hooks that someone other than transformers has put on the model."""
    return tuple(
        key
        for m in module.modules()
        for key, hook in (*m._forward_hooks.items(), *m._forward_pre_hooks.items())
        if not (getattr(hook, "__module__", None) or "").startswith("transformers.")
    )
