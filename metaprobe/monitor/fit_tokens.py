"""From token probes to a monitor of long replies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from metaprobe.data.grouping import fingerprints
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset
from metaprobe.engine.model import Model
from metaprobe.monitor.abstain import COVERAGE
from metaprobe.monitor.monitor import Monitor
from metaprobe.monitor.policy import Policy
from metaprobe.monitor.scope import Scope
from metaprobe.probes.tokens.crossfit import TokenProbes, token_folds
from metaprobe.probes.tokens.detector import Calibration, TokenDetector, pooled
from metaprobe.probes.tokens.states import TokenStates
from metaprobe.probes.tokens.table import first_rows
from metaprobe.stats.splits import TEST

_LONGEST_CAP = 512  # tokens that it lets the model write by default


def token_monitor(
    model: Model, task: Task, preset: Preset, states: TokenStates, probes: TokenProbes, calibration: Calibration
) -> Monitor:
    """One that flags, and never saw the test fold. `calibration` is that fold's."""
    table, weights = states.table, torch.from_numpy(probes.weights)
    detector = TokenDetector(
        weights, probes.bias, probes.layer, "response", states.site, calibration, width=model.width
    )
    odds = calibration.token_odds(probes.scores[TEST], table.surprisal, table.entropy)
    fitting = token_folds(table, first_rows(table.reply)).folds != TEST
    threshold = np.quantile(calibration.chances("reply", pooled(odds, table.reply))[fitting], COVERAGE)

    seen = np.flatnonzero(table.folds != TEST)
    prompts, layer = [states.prompts[i] for i in seen], _middle(states.layers, model.n_layers)
    lengths = [len(prompt.response or ()) for prompt in prompts]
    at_prompts = torch.from_numpy(states.prompt_states(layer)[seen])
    cap = preset.max_new_tokens if task[0].response is None else min(max(*lengths, 1), _LONGEST_CAP)
    return Monitor(
        model,
        detector,
        Policy(float(threshold), "flag"),
        replace(preset, max_new_tokens=cap),
        task.kind,
        task=task.name,
        fitted_on=fingerprints([table.items[i] for i in seen]),
        scope=Scope.of(model, layer, prompts, at_prompts, lengths, table.folds[seen]),
    )


def _middle(layers: Sequence[int], depth: int) -> int:
    return min(layers, key=lambda layer: abs(layer - depth // 2))
