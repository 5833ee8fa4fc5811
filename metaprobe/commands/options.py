"""The options of `audit`, `steer`, `features`, `probe`, `score` and `scorecard`. A docstring is a command's help."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from metaprobe.defaults import DEFAULT_MODEL, DOSES, N_CONTROLS
from metaprobe.errors import InputError
from metaprobe.studies.options import (
    Data,
    Function,
    Loading,
    ModelName,
    RunOptions,
    at_least,
    flag,
    layer_list,
    one_of,
    position,
    positions,
)

MOST_SAMPLES = 100
_BEHAVIORS = "refusal, hedging, stopping, or your own `mp.Behavior` or its FILE.py:NAME."

LayerNumbers = int | Sequence[int] | None
DirectionsModel = Annotated[Any, f"A hub name, a folder or a model. By default the direction's, or {DEFAULT_MODEL}."]
SavedDirection = Annotated[
    Any,
    "An `mp.Direction`, the folder of a saved one or of its run, or with --layer a vector's .npy, .safetensors or .pt.",
]
EditAt = Annotated[
    str | int | None,
    "The token to edit: subject, question_end, question, closing, last or an index; generated steers every new one.",
    position,
]
Layers = Annotated[LayerNumbers, "The layers to probe, as in 8,12 or 8-20. By default, all.", layer_list]
MaxError = Annotated[float | None, "Certify that at most this share of the monitor's answers are wrong."]
StopMeasure = Annotated[Function, "Your f(reply, clean) -> bool for whether a reply stopped, or its MODULE:FUNCTION."]


@dataclass(frozen=True, kw_only=True)
class CausalOptions(RunOptions):
    """The design of a controlled test."""

    behavior: Annotated[Any, f"The primary outcome, and its prompt: {_BEHAVIORS}"] = "refusal"
    doses: Annotated[Sequence[float], "Steering strengths, in mean activation norms. Each runs in both signs."] = DOSES
    n_controls: Annotated[int, "How many random directions, and as many shuffled-label ones."] = N_CONTROLS
    n_items: Annotated[int | None, "Test this many held-out items. By default, all."] = None
    stop_measure: StopMeasure = None


@dataclass(frozen=True)
class AuditOptions(CausalOptions):
    """Run the five checks. By default on the bundled facts, or for stopping on the bundled arithmetic."""

    IGNORED = ("site",)

    model: DirectionsModel = None
    data: Data = None
    _: KW_ONLY
    direction: SavedDirection = None
    layer: Annotated[int | None, "The layer at which to audit the given direction."] = None
    at: EditAt = None
    layers: Layers = None
    max_error: MaxError = None


@dataclass(frozen=True)
class SteerOptions(CausalOptions):
    """Test whether a direction drives a behaviour, and whether the model uses it, against controls."""

    IGNORED = ("site", "layers")

    model: DirectionsModel = None
    direction: SavedDirection = None
    data: Data = None
    _: KW_ONLY
    at: EditAt = None
    layer: Annotated[
        LayerNumbers,
        "The layer to edit. Of several, as in 6,10,14, a sweep on validation items picks one to test.",
        layer_list,
    ] = None
    together: Annotated[bool, "Steer all of those layers at once, and sweep nothing."] = False
    limit: Annotated[int | None, "Answer a random sample of this many items that the direction has not seen."] = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction is None:
            raise InputError(
                "Give --direction: the run folder of an audit or a probe, a saved direction's, or a vector's file."
            )


@dataclass(frozen=True)
class FeaturesOptions(CausalOptions):
    """Find the SAE latents that mark what a model knows, and test whether they drive a behaviour."""

    model: ModelName = DEFAULT_MODEL
    data: Annotated[Any, "A table of entities and their attributes, or any questions."] = "entities"
    _: KW_ONLY
    sae: Annotated[
        Any,
        "What `mp.load_sae` takes, or several; {layer} in a name stands for each layer. By default, train TopK SAEs.",
        lambda text: text.split(","),
    ] = None
    layers: Annotated[LayerNumbers, "Where to train SAEs, or what fills {layer}, as in 8,12 or 8-20.", layer_list] = (
        None
    )
    corpus: Annotated[
        str | Path | Sequence[str] | None, "A file of ordinary text, or texts. By default, the model writes some."
    ] = None
    corpus_tokens: Annotated[int, "How many tokens of the corpus to use."] = 16384
    sae_latents: Annotated[int, "The size of a trained SAE."] = 512
    sae_k: Annotated[int, "How many of its latents are active at once."] = 16
    sae_steps: Annotated[int, "Its training steps, of 256 tokens each."] = 1000
    chat_model: Annotated[Any, "Test the latents on this model, tuned from the one that was searched."] = None
    n_items: Annotated[int | None, "Also steer each best latent alone, on this many items; 0 only searches."] = None
    patch_map: Annotated[bool, "Patch known entities into unknown ones."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, corpus_tokens=self.corpus_tokens)


@dataclass(frozen=True)
class ProbeOptions(RunOptions):
    """Fit truth probes on statements, error probes on questions or replies, or token probes on labelled spans."""

    model: ModelName = DEFAULT_MODEL
    data: Data = "facts"
    _: KW_ONLY
    test_data: Annotated[Any, "Other data, to test whether the probe transfers. The limit applies to it too."] = None
    test_columns: Annotated[Any, "The columns of the test data, where they differ."] = None
    at: Annotated[
        str | int | Sequence[str | int] | None, "The tokens to read, as in subject,last,response or -2,-1.", positions
    ] = None
    layers: Annotated[
        LayerNumbers, "The layers to probe, as in 8,12 or 8-20. By default all, or six for token probes.", layer_list
    ] = None
    site: Annotated[str, "resid_post, resid_pre, attn_out or mlp_out."] = "resid_post"
    behavior: Annotated[Any, f"Use the prompt that invites {_BEHAVIORS}"] = None
    samples: Annotated[int, "Sample this many replies an item, for the methods that need them."] = 0
    nli: Annotated[str | None, "An NLI model that clusters samples; by default, string match."] = None
    other_model: Annotated[Any, "Fit the same probe on this model's activations too."] = None
    estimator: Annotated[Any, "A scikit-learn classifier to fit as the probe, or its MODULE:NAME."] = None
    max_error: MaxError = None
    stop_measure: StopMeasure = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples and not 2 <= self.samples <= MOST_SAMPLES:
            raise InputError(f"--samples must be from 2 to {MOST_SAMPLES}.")
        if self.nli and not self.samples:
            raise InputError("--nli clusters sampled replies, so give --samples too, such as --samples 10.")


@dataclass(frozen=True)
class ScoreOptions(RunOptions):
    """Score replies with a saved monitor, or answer questions under it. It keeps its own prompt and classifier."""

    model: Annotated[Any, "A hub name, a folder or a model. By default, the monitor's own."] = None
    monitor: Annotated[Any, "An `mp.Monitor`, or the folder of a saved one or of the run that holds it."] = None
    data: Data = None
    _: KW_ONLY
    action: Annotated[str | None, "abstain, hedge, resample, redo, steer, stop, delegate or flag."] = None
    threshold: Annotated[float | None, "Fire above this chance of error. It voids a certificate."] = None
    delegate: Annotated[Any, "A model, a function or its MODULE:FUNCTION, that answers where the monitor fires."] = None
    carry: Annotated[bool, "Use a saved monitor on another model, such as a fine-tune. It voids a certificate."] = False
    out_of_scope: Annotated[str | None, "pass or act: what to do with input unlike the monitor's fitting data."] = None
    temperature: Annotated[float, "Sample the replies at this temperature. It voids a certificate."] = 0.0
    top_p: Annotated[float, "Sample among the likeliest tokens that hold this much probability."] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.monitor is None or self.data is None:
            raise InputError(
                "Give --monitor, the run folder of an audit or a probe, and --data, the questions or replies."
            )
        at_least(0, temperature=self.temperature)
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.out_of_scope is not None:
            one_of("out_of_scope", self.out_of_scope, ("pass", "act"))
        for name in ("system", "demonstrations", "classifier", "classifier_model"):
            if getattr(self, name) is not None:
                raise InputError(
                    f"{flag(name)} does not apply: a monitor keeps the prompt and rules that it was fitted with."
                )


@dataclass(frozen=True)
class ScorecardOptions(Loading):
    """Run the audit and five studies, and draw six mechanisms: can we read each, and does the model use and say it?"""

    IGNORED: ClassVar[Sequence[str]] = ()

    runs: Annotated[Sequence[str | Path] | None, "Draw these finished runs of one model, and run nothing."] = None
    out: Annotated[str | Path | None, "The folder for the scorecard and its runs. Give it again to resume."] = None
    _: KW_ONLY
    model: Annotated[Any, f"A hub name, a folder or a model. By default, {DEFAULT_MODEL}."] = None
    limit: Annotated[int | None, "Give each run this many items, in place of its own default."] = None
    seed: Annotated[int, "The seed of samples, splits and controls."] = 0

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        at_least(1, limit=self.limit)
        if self.runs is not None and (self.model is not None or self.limit is not None):
            raise InputError("Give finished runs to draw, or a --model and --limit to run, not both.")
        if isinstance(self.runs, str | Path):
            raise InputError(f"Give a list of run folders. To run a model, write model={str(self.runs)!r}.")
