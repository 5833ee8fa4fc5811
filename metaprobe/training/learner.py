"""A model in training, as a value: each stage gives a new one, and the user's model is never touched."""

from __future__ import annotations

import copy
import json
import math
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from metaprobe import __version__
from metaprobe.confidence.prompt import ConfidencePrompt
from metaprobe.engine import cluster
from metaprobe.engine.load import load_like, weights_hash
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.store.cache import batch_folder, checkpoint_folder
from metaprobe.store.shards import ShardError, checksum, read_shard, write_shard

Epochs = Annotated[float, "Passes over the training items."]
LearningRate = Annotated[float | None, "By default 1e-3, or 2e-4 for GRPO. With --full, a hundredth of that."]
Batch = Annotated[int, "Items a step, in each process."]
Full = Annotated[bool, "Train every weight, in float32, in place of a LoRA adapter."]
Rank = Annotated[int, "The rank of the LoRA adapter."]
Shuffled = Annotated[bool, "A control: deal the rewards, or the replies to teach, out at random."]
Rehearse = Annotated[float, "The share of training items on which it is also taught its own answer, to keep answering."]
Rollouts = Annotated[int, "Replies sampled for each item at each step of GRPO."]
Kl = Annotated[float, "The weight of GRPO's penalty on moving from the untrained model."]

Lesson = tuple[Prompt, list[int]]  # and the reply to teach
Log = list[dict[str, Any]]  # a row for each step
Reward = Callable[[Sequence[int | None], Any], list[float]]  # from an item's sampled replies and its target


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, from the extra 'train'. In metaprobe's clone: pip install '.[train]'"
        )


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    batch: int
    full: bool
    rank: int
    shuffled: bool
    seed: int
    kl: float = 0.0

    @classmethod
    def of(
        cls,
        learning_rate: float | None,
        batch: int,
        full: bool,
        rank: int,
        shuffled: bool,
        seed: int,
        kl: float | None = None,
    ) -> Recipe:
        """Checked, before any model loads. Only GRPO has a `kl`."""
        require("trl", "peft")
        usual = (1e-3 if kl is None else 2e-4) / (100 if full else 1)
        rate, kl = usual if learning_rate is None else learning_rate, kl or 0.0
        positive(learning_rate=rate, batch=batch, rank=rank)
        positive(zero=True, kl=kl)
        return cls(rate, batch, full, rank, shuffled, seed, kl)


def positive(zero: bool = False, **values: float) -> None:
    for name, value in values.items():
        if not (0 < value < math.inf or (zero and value == 0)):
            raise InputError(f"--{name.replace('_', '-')} must be {'0 or more' if zero else 'above 0'}, not {value}.")


@dataclass(frozen=True, eq=False)
class Learner:
    base: Model
    recipe: Recipe
    weights: Mapping[str, Tensor] = field(default_factory=dict, repr=False)  # those that training has changed
    log: Log = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, base: Model, recipe: Recipe) -> Learner:
        """Call it before the model first runs: on several GPUs, the trainer's process group must be the first."""
        from accelerate import PartialState

        module = base.module
        if any(hasattr(part, "active_adapters") and hasattr(part, "base_layer") for part in module.modules()):
            raise InputError(f"{base.name} already has an adapter. Give its base model, or merge the adapter into it.")
        if len({p.device for p in module.parameters()}) > 1 or module.device.type == "meta":
            raise InputError("Training needs the whole model on one device. For several GPUs, use accelerate launch.")
        if recipe.full and recipe.kl and not (base.revision or Path(base.name).is_dir()):
            raise InputError("With --full, --kl loads the untrained model again, so give it by its name or folder.")
        if base.processes > 1:
            PartialState(cpu=module.device.type == "cpu")
        elif cluster.launched()[1] > 1:
            raise InputError("Several processes were launched, so load the model with distributed=True.")
        return cls(base, recipe)

    def module(self) -> Any:
        """A new trainable copy. Under LoRA it shares the frozen weights' memory."""
        from peft import LoraConfig, get_peft_model

        base = self.base
        if self.recipe.full:
            module = copy.deepcopy(base.module).float().requires_grad_()
        else:
            frozen = {id(p): nn.Parameter(p.data, requires_grad=False) for p in base.module.parameters()}
            module, rank = copy.deepcopy(base.module, frozen), self.recipe.rank
            module.name_or_path = None  # or PEFT asks the hub about it at every checkpoint
            config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
            with torch.random.fork_rng([]), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2 by itself
                torch.default_generator.manual_seed(self.recipe.seed)
                module = get_peft_model(module, config, revision=base.revision)
        module.load_state_dict(self.weights, strict=False)
        return module.eval()

    @cached_property
    def model(self) -> Model:
        """Ready for any other call."""
        return load_like(self.base, self.module(), f"{self.base.name}, trained") if self.weights else self.base

    @property
    def kind(self) -> str:
        return "weights" if self.recipe.full else "adapter"

    def save(self, folder: str | Path) -> Path:
        """A PEFT adapter's folder, or after full training a transformers one."""
        module, folder, name = self.module(), Path(folder).expanduser(), self.base.name
        if self.recipe.full:
            module.save_pretrained(folder)
        else:
            module.active_peft_config.base_model_name_or_path = (
                str(Path(name).resolve()) if Path(name).is_dir() else name
            )
            module.save_pretrained(folder, save_embedding_layers=False)
        self.base.tokenizer.save_pretrained(folder)
        return folder

    def describe(self) -> dict[str, Any]:
        versions = {name: version(name) for name in ("trl", "peft", "accelerate")}
        return asdict(self.recipe) | {"steps": len(self.log), "processes": self.base.processes, "versions": versions}

    def imitate(self, label: str, taught: Sequence[Lesson], epochs: float, rehearsed: Sequence[Lesson] = ()) -> Learner:
        """Supervised training, with the loss on the replies and on the token that ends each."""
        from metaprobe.training.trainers import supervised

        base, order = self.base, np.random.default_rng([self.recipe.seed, 11]).permutation(len(taught))
        if self.recipe.shuffled:
            taught = [(prompt, taught[i][1]) for (prompt, _), i in zip(taught, order, strict=True)]
        prompts, replies = zip(*taught, *rehearsed, strict=True)
        ids = [list(prompt.ids) for prompt in base.encode(prompts, max(map(len, replies)) + 2)]
        rows = [(own, [*reply, *_ending(base, own)]) for own, reply in zip(ids, replies, strict=True)]
        ordered = self._ordered(rows, epochs)
        return self._stage(label, ordered, (), lambda module, folder: supervised(self, module, ordered, folder))

    def reinforce(
        self,
        label: str,
        voice: ConfidencePrompt,
        rows: Sequence[tuple[Prompt, Any]],
        reward: Reward,
        rollouts: int,
        epochs: float,
        balance: bool = False,
    ) -> Learner:
        """GRPO on prompts, each with the target that `reward` needs. With `balance`, the targets take turns."""
        from metaprobe.training.trainers import grpo

        ordered = self._ordered(rows, epochs, [target for _, target in rows] if balance else None)

        def trainer(module: Any, folder: Path) -> Any:
            return grpo(self, module, ordered, folder, voice, reward, rollouts)

        return self._stage(label, ordered, (voice, reward.__qualname__, rollouts), trainer)

    def _ordered(self, rows: Sequence[Any], epochs: float, classes: Sequence[Any] | None = None) -> list[Any]:
        """Every step's rows, fixed beforehand, so that a resumed run sees the same."""
        step, rng = self.recipe.batch * self.base.processes, np.random.default_rng([self.recipe.seed, len(self.log)])
        size, kinds = step * math.ceil(epochs * len(rows) / step), np.array(classes or [0] * len(rows))
        pools = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        dealt = [[i for _ in range(math.ceil(size / len(pool))) for i in rng.permutation(pool)] for pool in pools]
        return [rows[i] for turn in zip(*dealt, strict=False) for i in turn][:size]

    def _stage(self, label: str, rows: Sequence[Any], settings: Any, trainer: Callable[[Any, Path], Any]) -> Learner:
        """Named by all that decides its outcome. A finished one is read back, and an unfinished one resumes."""
        from metaprobe.training.trainers import fit

        if not rows:
            return self
        start = (weights_hash(self.base), [checksum(t) for _, t in sorted(self.weights.items())])
        about = (__version__, start, self.describe(), self.base.thinking, self.base.tokenizer.chat_template)
        name = xxhash.xxh3_128_hexdigest(repr((about, settings, rows)).encode())
        done, folder, found = batch_folder() / f"{name}.safetensors", checkpoint_folder() / name, None
        if self.base.caches and self.base.rank == 0:
            with suppress(ShardError):
                found = read_shard(done)
        if self.base.processes > 1:  # all train, or none
            found = cluster.share((found or {}) if self.base.rank == 0 else None, 0)
        if not found:
            module = self.module()
            log = json.dumps(fit(self.base, label, lambda: trainer(module, folder)))
            found = {key: p.detach().cpu() for key, p in module.named_parameters() if p.requires_grad}
            if not all(tensor.isfinite().all() for tensor in found.values()):
                raise InputError("Training diverged: a weight is not finite. Lower --learning-rate.")
            found["log"] = torch.tensor(list(log.encode()), dtype=torch.uint8)
            if self.base.rank == 0:
                if self.base.caches:
                    with suppress(ShardError):  # a full disk must not lose what is in memory
                        write_shard(done, found)
                shutil.rmtree(folder, ignore_errors=True)
        steps = [row | {"stage": label} for row in json.loads(found.pop("log").numpy().tobytes())]
        return replace(self, weights=found, log=[*self.log, *steps])


def _ending(model: Model, prompt: Sequence[int]) -> list[int]:
    """A chat template closes the user's turn with the token that closes the model's."""
    if not model.chat:
        return list(model.tokenizer("\n", add_special_tokens=False)["input_ids"])
    return [*(token for token in reversed(prompt) if token in model.stop_ids), *model.stop_ids][:1]
