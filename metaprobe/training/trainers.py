"""trl's trainers, set up for short replies. This is the only file that imports trl."""

import copy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.stats.splits import stable_seed
from metaprobe.training.options import Grpo, Recipe

_CHECKPOINTS = 10  # a stage
_LONG = 64  # tokens of a reply, past which memory matters more than speed
_LOGGED = ("loss", "reward", "yes", "unreadable")


@dataclass(frozen=True)
class Stage:
    """One run of a trainer."""

    base: Model
    recipe: Recipe
    module: Any  # the copy to train
    folder: Path  # for checkpoints
    steps_before: int = 0  # of earlier stages, so that each stage has seeds of its own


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
            arguments = (placed, input_ids, attention_mask, logits_to_keep, *rest)
            return super()._get_per_token_logps_and_entropies(*arguments, **options)
        rows, copies = torch.cat([input_ids[:, :-1], attention_mask[:, :-1]], dim=1).unique(dim=0, return_inverse=True)
        ids, mask = rows.chunk(2, dim=1)
        output = placed(input_ids=ids, attention_mask=mask, logits_to_keep=logits_to_keep, use_cache=False)
        logp = output.logits[:, -logits_to_keep:].float().log_softmax(-1)
        entropy, positions = torch.special.entr(logp.detach().exp()).sum(-1), torch.arange(logits_to_keep).to(copies)
        return logp[copies[:, None], positions, input_ids[:, -logits_to_keep:]], entropy[copies], None


class _Advance(TrainerCallback):
    def __init__(self, advance: Callable[[float], None]) -> None:
        self.advance, self.done = advance, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance(state.global_step / state.max_steps - self.done)
        self.done = state.global_step / state.max_steps


def _settings(stage: Stage, rows: int) -> dict[str, Any]:
    recipe, module = stage.recipe, stage.base.module
    return {
        "output_dir": str(stage.folder) if stage.base.caches else tempfile.gettempdir(),
        "save_strategy": "steps" if stage.base.caches else "no",
        "save_steps": max(rows // (recipe.batch * stage.base.processes * _CHECKPOINTS), 1),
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


def _on_own_device(config: Any, stage: Stage) -> Any:
    """A lone process would otherwise move the model to the first GPU, and spread its batches over all that it sees."""
    device = stage.module.device
    config._n_gpu = min(config.n_gpu, 1)
    if stage.base.processes == 1:
        config._setup_devices = config.distributed_state.device = device  # the trainer's choice, and accelerate's
    elif device.type != "cpu" and device != config.device:
        raise InputError(f"This process trains on {config.device}, and its model is on {device}. Leave out --device.")
    return config


def supervised(stage: Stage, rows: Sequence[tuple[list[int], list[int]]]) -> Any:
    """A trainer on the token ids of prompts and their replies."""
    data = [{"input_ids": [*prompt, *reply], "labels": [-100] * len(prompt) + reply} for prompt, reply in rows]
    settings = _settings(stage, len(rows)) | {"per_device_train_batch_size": stage.recipe.batch}
    settings |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
    config = _on_own_device(SFTConfig(**settings), stage)
    tokenizer = copy.deepcopy(stage.base.tokenizer)  # trl sets its padding token
    return _Supervised(stage.module, config, train_dataset=Dataset.from_list(data), processing_class=tokenizer)


def grpo(stage: Stage, rows: Sequence[tuple[Prompt, Any]], method: Grpo) -> Any:
    """A GRPO trainer. A row of its dataset holds only its number in `rows`."""
    base, recipe, module = stage.base, stage.recipe, stage.module
    rollouts, room = method.rollouts, method.prompt.room(base)
    # The engine samples, so that an item's rollouts share its prompt.
    sampler = load(module, base.tokenizer, thinking=base.thinking, chat=base.chat, cache=False, progress=False)

    def sample(numbers: list[str], _: Any) -> dict[str, Any]:
        prompts = [rows[int(number)][0] for number in numbers]
        seed = stable_seed(recipe.seed, stage.steps_before, numbers)
        generations = sampler.generate(prompts, room, temperature=1.0, seed=seed)
        replies = [generation.token_ids or list(base.stop_ids[:1]) for generation in generations]
        return {"prompt_ids": [list(p.ids) for p in base.encode(prompts)], "completion_ids": replies, "logprobs": None}

    def rewards(prompts: list[str], completions: list[str], log_metric: Any, **_: Any) -> list[float]:
        replies = [method.prompt.reply_index(text) for text in completions]
        log_metric("yes", replies.count(1) / len(replies))
        log_metric("unreadable", replies.count(None) / len(replies))
        earned: list[float] = []
        for first in range(0, len(replies), rollouts):
            group = method.reward(replies[first : first + rollouts], rows[int(prompts[first])][1])
            rng = np.random.default_rng([recipe.seed, stage.steps_before, int(prompts[first])])
            earned += rng.permutation(group).tolist() if recipe.shuffled else group
        return earned

    untrained = {"revision": base.revision, "device_map": str(module.device)}  # how trl loads the reference
    together = 1 if room > _LONG else recipe.batch
    settings = _settings(stage, len(rows)) | {
        "per_device_train_batch_size": together * rollouts,
        "gradient_accumulation_steps": recipe.batch // together,
        "activation_checkpointing": room > _LONG,
        "num_generations": rollouts,
        "max_completion_length": room,
        "beta": recipe.kl,
        # As in GRPO's paper. trl's correction makes the pull fade as one decision takes over, when it is most needed.
        "use_bias_correction_kl": False,
        "model_init_kwargs": untrained if recipe.full and recipe.kl else None,
        "shuffle_dataset": False,
        "disable_dropout": True,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        trainer = _Grpo(
            module,
            rewards,
            _on_own_device(GRPOConfig(**settings), stage),
            Dataset.from_dict({"prompt": [str(number) for number in range(len(rows))]}),
            processing_class=copy.deepcopy(base.tokenizer),
            rollout_func=sample,
        )
    if "ref" in getattr(module, "peft_config", ()):
        module.delete_adapter("ref")  # without this copy of the stage's start, the reference is the untrained model
    return trainer


def fit(base: Model, label: str, trainer: Any) -> list[dict[str, Any]]:
    """Train, from the latest whole checkpoint if there is one, and return a row for each step."""
    trainer.remove_callback(PrinterCallback)
    # The trainer writes its state last, so a checkpoint that has one is whole.
    saved = Path(trainer.args.output_dir).glob("checkpoint-*/trainer_state.json") if base.caches else ()
    latest = max((str(path.parent) for path in saved), key=lambda path: int(path.rpartition("-")[2]), default=None)
    # Checkpointed activations are made again outside this block, and must come from the same kernel.
    products = nullcontext() if trainer.args.activation_checkpointing else fastest_products(base.module)
    # The trainer's settings made the first GPU the current one, whose random state a checkpoint would then hold.
    own_gpu = torch.cuda.device_of(next(trainer.model.parameters()))
    # No estimate is printed beforehand; the bar's own is right after a few steps.
    with base.bar(label, 1, seconds=10) as advance, products, own_gpu:
        trainer.add_callback(_Advance(advance))
        trainer.train(resume_from_checkpoint=latest)
    return [{key: row[key] for key in _LOGGED if key in row} for row in trainer.state.log_history if "loss" in row]
