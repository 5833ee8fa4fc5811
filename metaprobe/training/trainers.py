"""trl's trainers, set up for short replies. This is the only file that imports trl."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from metaprobe.confidence.prompt import ConfidencePrompt
from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.stats.splits import stable_seed

if TYPE_CHECKING:
    from metaprobe.training.learner import Learner, Log, Reward

_CHECKPOINTS = 10  # a stage
_LONG = 64  # tokens of a reply, past which memory matters more than speed
_LOGGED = ("loss", "reward", "yes", "unreadable")


class _Quiet:
    def _send_telemetry(self) -> None:
        """trl would report each run to the hub."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """It would be written beside every checkpoint."""


class _Supervised(_Quiet, SFTTrainer):
    pass


class _Grpo(_Quiet, GRPOTrainer):
    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *rest: Any, **options: Any
    ) -> Any:
        """Rows that differ only in their last token need one pass, so all of an item's one-word rollouts share one."""

        def placed(**inputs: Any) -> Any:  # trl pads on the left and gives no positions, which GPT-2 needs
            return model(**inputs, position_ids=(inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0))

        if logits_to_keep > _LONG or options.get("compute_aux_loss"):
            own = (placed, input_ids, attention_mask, logits_to_keep, *rest)
            return super()._get_per_token_logps_and_entropies(*own, **options)
        rows, copies = torch.cat([input_ids[:, :-1], attention_mask[:, :-1]], dim=1).unique(dim=0, return_inverse=True)
        ids, mask = rows.chunk(2, dim=1)
        said = placed(input_ids=ids, attention_mask=mask, logits_to_keep=logits_to_keep, use_cache=False)
        logp = said.logits[:, -logits_to_keep:].float().log_softmax(-1)
        entropy, places = torch.special.entr(logp.detach().exp()).sum(-1), torch.arange(logits_to_keep).to(copies)
        return logp[copies[:, None], places, input_ids[:, -logits_to_keep:]], entropy[copies], None


class _Advance(TrainerCallback):
    def __init__(self, advance: Callable[[float], None]) -> None:
        self.advance, self.done = advance, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance(state.global_step / state.max_steps - self.done)
        self.done = state.global_step / state.max_steps


def _settings(learner: Learner, folder: Path, rows: int) -> dict[str, Any]:
    recipe, module = learner.recipe, learner.base.module
    return {
        "output_dir": str(folder) if learner.base.caches else tempfile.gettempdir(),
        "save_strategy": "steps" if learner.base.caches else "no",
        "save_steps": max(rows // (recipe.batch * learner.base.processes * _CHECKPOINTS), 1),
        "save_total_limit": 2,  # a kill may cut the newer one short
        "num_train_epochs": 1,
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "seed": recipe.seed,
        "use_cpu": module.device.type == "cpu",
        "bf16": module.device.type == "cuda" and module.dtype == torch.bfloat16,
        "activation_checkpointing": False,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def _on_own_device(config: Any) -> Any:
    """One process that sees several GPUs would otherwise spread over all of them."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


def supervised(learner: Learner, module: Any, rows: Sequence[tuple[list[int], list[int]]], folder: Path) -> Any:
    data = [{"input_ids": [*prompt, *reply], "labels": [-100] * len(prompt) + reply} for prompt, reply in rows]
    own = {"per_device_train_batch_size": learner.recipe.batch, "dataset_kwargs": {"skip_prepare_dataset": True}}
    config = _on_own_device(SFTConfig(**_settings(learner, folder, len(rows)), **own, max_length=None))
    tokenizer = copy.deepcopy(learner.base.tokenizer)  # trl sets its padding token
    return _Supervised(module, config, train_dataset=Dataset.from_list(data), processing_class=tokenizer)


def grpo(
    learner: Learner,
    module: Any,
    rows: Sequence[tuple[Prompt, Any]],
    folder: Path,
    voice: ConfidencePrompt,
    reward: Reward,
    rollouts: int,
) -> Any:
    """A dataset row holds only its number. The engine samples, so that an item's rollouts share its prompt."""
    base, recipe = learner.base, learner.recipe
    sampler, room = load(module, base.tokenizer, thinking=base.thinking, cache=False, progress=False), voice.room(base)

    def sample(numbers: list[str], _: Any) -> dict[str, Any]:
        prompts = [rows[int(number)][0] for number in numbers]
        said = sampler.generate(
            prompts, room, temperature=1.0, seed=stable_seed(recipe.seed, len(learner.log), numbers)
        )
        replies = [reply.token_ids or list(base.stop_ids[:1]) for reply in said]
        return {"prompt_ids": [list(p.ids) for p in base.encode(prompts)], "completion_ids": replies, "logprobs": None}

    def rewards(prompts: list[str], completions: list[str], log_metric: Any, **_: Any) -> list[float]:
        said, found = [voice.reply_index(text) for text in completions], list[float]()
        for first in range(0, len(said), rollouts):
            own = reward(said[first : first + rollouts], rows[int(prompts[first])][1])
            rng = np.random.default_rng([recipe.seed, len(learner.log), int(prompts[first])])
            found += rng.permutation(own).tolist() if recipe.shuffled else own
        log_metric("yes", said.count(1) / len(said))
        log_metric("unreadable", said.count(None) / len(said))
        return found

    together = 1 if room > _LONG else recipe.batch
    own: dict[str, Any] = {
        "per_device_train_batch_size": together * rollouts,
        "gradient_accumulation_steps": recipe.batch // together,
        "activation_checkpointing": room > _LONG,
        "num_generations": rollouts,
        "max_completion_length": room,
        "beta": recipe.kl,
        # As in GRPO's paper. trl's correction makes the pull fade as one decision takes over, when it is most needed.
        "use_bias_correction_kl": False,
        "model_init_kwargs": {"revision": base.revision} if recipe.full and recipe.kl else None,
        "shuffle_dataset": False,
        "disable_dropout": True,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        trainer = _Grpo(
            module,
            rewards,
            _on_own_device(GRPOConfig(**_settings(learner, folder, len(rows)) | own)),
            Dataset.from_dict({"prompt": [str(number) for number in range(len(rows))]}),
            processing_class=copy.deepcopy(base.tokenizer),
            rollout_func=sample,
        )
    if "ref" in getattr(module, "peft_config", ()):
        module.delete_adapter("ref")  # without this copy of the stage's start, the reference is the untrained model
    return trainer


def fit(base: Model, label: str, build: Callable[[], Any]) -> Log:
    trainer = build()
    trainer.remove_callback(PrinterCallback)
    # The trainer writes its state last, so a checkpoint that has one is whole.
    saved = Path(trainer.args.output_dir).glob("checkpoint-*/trainer_state.json") if base.caches else ()
    latest = max((str(path.parent) for path in saved), key=lambda path: int(path.rpartition("-")[2]), default=None)
    # Checkpointed activations are made again outside this block, and must come from the same kernel.
    products = nullcontext() if trainer.args.activation_checkpointing else fastest_products(base.module)
    # No estimate is printed beforehand; the bar's own is right after a few steps.
    with base.bar(label, 1, seconds=10) as advance, products:
        trainer.add_callback(_Advance(advance))
        trainer.train(resume_from_checkpoint=latest)
    return [{key: row[key] for key in _LOGGED if key in row} for row in trainer.state.log_history if "loss" in row]
