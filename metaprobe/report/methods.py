"""The methods paragraph and the command that reproduces a run. A sentence is written only from what the run records."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from metaprobe.defaults import RELOAD_OPTIONS
from metaprobe.report.calls import call, script
from metaprobe.report.codec import plain
from metaprobe.report.record import Record
from metaprobe.report.text import layers_name, listed, place_name

_RULES = ("metaprobe.grading.", "metaprobe.tasks.", "metaprobe.behavior.")  # the last two are released names
_COMMANDS = ("audit", "probe", "steer", "features")  # their runs store provenance and no prose
_PINNED = ("model", "revision", "data", "seed")
# Those that are combined. A run may hold other comparisons, such as with another model's probe.
_BASELINES = {
    "sequence_probability": "sequence probability",
    "min_token_probability": "minimum token probability",
    "entropy": "token entropy",
    "length": "length",
    "letter_probability": "answer-letter probability",
    "p_true": "P(True)",
    "p_true_samples": "P(True) with samples",
    "self_consistency": "self-consistency",
    "semantic_entropy": "semantic entropy",
    "text_only": "a text-only classifier",
    "topic": "the rate of error in the item's topic",
}


def paragraph(result: Record) -> str:
    """The methods of a run, ready for a paper."""
    about = plain(result.provenance)
    if result.command in ("audit", "steer", "features"):  # these always have the model answer
        about["given_replies"] = False
    try:
        sentences = [*_setting(about)]
        # A study that states its own method may have several prompts, and use these keys in another sense.
        if result.command in _COMMANDS or not result.methods:
            sentences += _asking(about)
        if result.command in _COMMANDS:
            sentences += [*_probing(result, about), *_latents(about), *_swapping(about), *_steering(result, about)]
        return " ".join(filter(None, [*sentences, result.methods, *_judges(result, about), *_closing(result, about)]))
    except (TypeError, ValueError, LookupError, AttributeError):
        if result.command in _COMMANDS and "data_hash" in about:  # we wrote this provenance, so the fault is ours
            raise
        return result.methods  # a user's own result or study may use these keys in any sense


def _setting(about: Mapping[str, Any]) -> Iterator[str]:
    if about.get("model"):
        revision = f"revision {about['revision'][:10]}" if about.get("revision") else None
        details = ", ".join(filter(None, [revision, about.get("dtype"), _quantisation(about), about.get("device")]))
        data = f" on {about['items']:,} items of “{about['data']}”" if "items" in about and "data" in about else ""
        yield f"We ran {about['model']} ({details}){data}." if details else f"We analysed {about['model']}{data}."


def _quantisation(about: Mapping[str, Any]) -> str | None:
    if not (method := about.get("quantization")):
        return None
    if about.get("quantize"):
        return f"weights quantised to {about['quantize']} by {method}"
    if (config := about.get("quantization_config", {})).get("load_in_8bit") and config.get("llm_int8_threshold"):
        return "quantised by LLM.int8, under which a prompt's activations depend on its batch"
    return f"weights quantised by {method}"


def _asking(about: Mapping[str, Any]) -> Iterator[str]:
    if not (counts := about.get("replies")):
        return
    parts = [f"the system line “{about['system']}”"] if about.get("system") else []
    if shown := len(about.get("demonstrations") or ()):
        parts.append("1 demonstration" if shown == 1 else f"{shown} demonstrations")
    if parts:
        yield f"Each prompt held {listed(parts)}."
    if about.get("external_detector"):
        yield "The replies had been written by another model, and were read by teacher forcing."
    elif about.get("given_replies"):
        yield "The replies came with the data, and were read by teacher forcing."
    elif about.get("given_replies") is False:
        yield f"Replies were greedy, of at most {about['max_new_tokens']} tokens."
    grader, classifier = (
        "metaprobe's rules" if name.startswith(_RULES) else name
        for name in (about.get("grader", ""), about.get("classifier", ""))
    )
    if grader and classifier:
        unlabelled = "" if about.get("given_replies") is False else ", where the data gave no label,"
        by = "" if grader == classifier else f" by {grader},"
        yield f"Replies were graded{unlabelled}{by} and marked as refusals or hedges by {classifier}."
    yield f"The outcomes were {listed([f'{n:,} {status}' for status, n in counts.items()])}."


def _probing(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    def defined(name: str) -> bool:
        return name in result.findings and result[name].value is not None

    if not defined("auroc.combined"):
        return
    classes = "true from false statements" if "predicts_truth" in result.findings else "wrong from right answers"
    if "auroc.probe.direction" in result.findings:
        yield f"The projection on a direction fitted elsewhere was used to tell {classes}."
    else:
        yield f"Linear probes were fitted to tell {classes}, and their position, layer and penalty chosen in each fold."
    yield f"Scores were cross-fitted over five folds that keep groups whole (n = {result['auroc.probe'].n:,})."
    names = [words for name, words in _BASELINES.items() if f"probe_minus.{name}" in result.findings]
    yield f"The primary outcome is the AUROC that the probe adds to a combination of baselines: {listed(names)}."
    if about.get("samples"):
        meaning = f"entailment under {about['nli']}" if about.get("nli") else "string match"
        yield f"Sampling baselines used {about['samples']} replies an item at temperature 1, clustered by {meaning}."
    if about.get("other_model"):
        yield f"The same probe was fitted on the states of {about['other_model']}."
    if about.get("test_data"):
        yield f"Transfer was tested on “{about['test_data']}”, on which nothing was fitted or chosen."
    if defined("nie"):
        yield (
            f"The difference of class means was added to or taken from {result['nie'].n} held-out statements, and its "
            "effect on the model's judgement compared with random positions, random and shuffled-label directions."
        )
    if defined("helps_without_oracle"):
        yield "Abstaining on the combined score, at a threshold set on other folds, was compared with a random trigger."
    if defined("self_report_agrees"):
        yield (
            f"The model rated {result['self_report_agrees'].n} of its answers from 0 to 9, and the expected digit was "
            "rank-correlated with the probe, holding every baseline fixed."
        )


def _latents(about: Mapping[str, Any]) -> Iterator[str]:
    if not about.get("sae"):
        return
    if recipe := about.get("sae_recipe"):
        text = "given text" if about["corpus"] == "given" else f"text {about['corpus']}"
        yield (
            f"A TopK sparse autoencoder ({recipe['latents']:,} latents, k = {recipe['k']}, {recipe['steps']:,} steps; "
            f"{listed(about['sae'])}) was fitted and checked on {about['corpus_tokens']:,} tokens of {text}, mixed "
            "with unlabelled training items."
        )
    else:
        yield f"Latents came from the sparse autoencoder {listed(about['sae'])}."
    if "latent.known" in about or "latent.unknown" in about:
        yield "An entity counted as known with two right answers or more, and as unknown with none."
    yield (
        "Latents were ranked on three fifths of the items, tested against the best latent under shuffled labels, and "
        "reported on the other two fifths."
    )
    if swapped := about.get("latent_set"):
        yield from _latent_set(swapped, about)
    if {"steering.known", "steering.unknown"} & set(about):
        yield f"Entity latents were steered in {about['chat_model'] or 'the same model'}, under a prompt of their own."


def _latent_set(swapped: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[str]:
    chosen = "The layer, by swapping whole states, and the size of a set" if swapped["mapped"] else "The size of a set"
    traits = ", without those that tracked a name's length, rarity or region," * (swapped["at"] == "subject")
    yield (
        f"Latents were also ranked by their difference between the classes{traits} in the prompt that was edited. "
        f"{chosen} of the best {'were' if swapped['mapped'] else 'was'} chosen on one of the training fifths."
    )
    yield (
        f"In {about['chat_model'] or 'the same model'}, each of {swapped['pairs']:,} held-out items took a donor's "
        f"values of those {len(swapped['latents'])} latents at {place_name(swapped['at'])} (layer {swapped['layer']}), "
        "and kept the others and the reconstruction error. The mediated share is the effect on the "
        f"{swapped['readout']} of {swapped['behavior']} over that of the donor's whole activation, with a Fieller "
        "interval that allows for shared donors. The controls were the same move at a random position, "
        f"{swapped['controls']} sets of other latents of like frequency, and as many ranked on shuffled labels."
    )


def _swapping(about: Mapping[str, Any]) -> Iterator[str]:
    if (trial := about.get("trial")) and trial["adapted"]:
        yield (
            f"The demonstrations were training items, chosen among {len(trial['rates']) - 1} set(s) by the behaviour's "
            "rate alone, and were left out of every analysis."
        )
    if "band" not in about:
        return
    direction, pairs = about["direction"], about["control_pairs"]
    controls = ["the same move at a random position"]
    controls.append(f"{about['controls']} random directions (on {pairs['random_direction']} of the pairs)")
    if shuffled := pairs.get("shuffled_label"):
        controls.append(f"{about['controls']} shuffled-label directions at their fitted length (on {shuffled})")
    yield "Each item was labelled by whether the model's best guess was right when it could not refuse."
    if about["mapped"]:
        yield "The position and layers were chosen by swapping whole states between validation items."
    yield (
        f"Each of {about['pairs']:,} held-out items took the whole activation of a donor of the other label, or only "
        f"its projection on the {_name(direction)}, at {place_name(direction['at'])} ({direction['site']}, "
        f"{layers_name(about['band'])}). The mediated share is the second effect on the "
        f"{about.get('readout', 'log-odds')} of {about['behavior']} over the first, with a Fieller interval that "
        f"allows for shared donors. The controls were {listed(controls)}. This is version {about['method_version']} of "
        "the method."
    )


def _name(direction: Mapping[str, Any]) -> str:
    return f"{direction['target'] if direction.get('has_labels', True) else 'given'} direction"


def _steering(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    runs = {"": about} | {f"{k.partition('.')[2]}.": run for k, run in about.items() if k.startswith("steering.")}
    for prefix, run in runs.items():
        if "primary_dose" not in run:
            continue
        direction, strength = run["direction"], run["primary_dose"]
        latent = direction.get("latent")
        ran = {name for name, estimate in result.findings.items() if estimate.value is not None}
        controls = ["the same vector at random positions"] if f"{prefix}beats_random.random_position" in ran else []
        controls += [f"{run['controls']} random {'directions' if latent is None else 'latents or directions'}"]
        controls += [f"{run['controls']} shuffled-label directions"] if direction.get("has_labels", True) else []
        compared = f"was compared with {listed(controls)}; positions are tested in pairs and directions by rank"
        if "method_version" in run and "drives_behavior" not in result.findings:
            compared = "is secondary evidence, with one control of each kind"
        if sweep := run.get("sweep"):
            yield f"The layer was chosen among {layers_name(sweep['layers'])} on {sweep['items']} other items."
        if run.get("dose_chosen_on"):
            yield f"The tested strength was chosen on {run['dose_chosen_on']} other items, within a KL budget."
        layers = layers_name(run.get("steered_layers", [direction["layer"]]))
        yield (
            f"The {_name(direction)}{'' if latent is None else f' (latent {latent})'} was added at "
            f"{place_name(direction['at'])} ({direction['site']}, {layers}) of {result[f'{prefix}swing'].n} items, at "
            f"{listed([f'±{d:g}' for d in run['doses'] if d > 0])} times the mean activation norm. Its steering "
            f"effect, the difference in the {run.get('readout', 'log-odds')} of {run['behavior']} at +{strength:g} and "
            f"at -{strength:g}, {compared}."
        )
        if {f"{prefix}ablation", f"{prefix}patching"} <= ran:
            yield "It was also mean-ablated, and patched between right and wrong items."


def _judges(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    if result.command not in _COMMANDS and result.methods:
        for role in ("grader", "classifier"):
            if about.get(role) and not about[role].startswith("metaprobe."):
                yield f"The {role} was {about[role]}."


def _closing(result: Record, about: Mapping[str, Any]) -> Iterator[str]:
    levels = {estimate.level for estimate in result.findings.values() if estimate.low is not None}
    if 0.95 in levels:
        yield "Intervals are 95%." if len(levels) == 1 else "Intervals are 95% unless marked otherwise."
    if versions := about.get("versions"):
        seed = f", with seed {about['seed']}" if "seed" in about else ""
        yield f"We used {listed([f'{name} {number}' for name, number in versions.items()])}{seed}."


def reproduction(result: Record) -> str | None:
    """The command or the Python that makes this run again."""
    about = plain(result.provenance)
    if line := about.get("command_line"):
        return _pinned(str(line), result.command, about)
    if about.get("python_call"):
        return _what_ran(about) + str(about["python_call"])
    if result.command not in _COMMANDS or not {"model", "data"} <= set(about):
        return None
    loading = {key: repr(about[key]) for key in RELOAD_OPTIONS if about.get(key) is not None}
    lines = [
        "# Rebuilt from the provenance. Add any other option that the run had, such as limit or layers.",
        f"model = {call('load', repr(about['model']), **loading)}",
    ]
    options = {key: repr(about[key]) for key in ("data", "behavior", "seed") if about.get(key) is not None}
    if result.command == "features":
        options.pop("behavior", None)  # that of the quiz, not of the steering
    if result.command == "steer":
        options["direction"] = "run_folder"
    return script(lines, call(result.command, "model", **options))


def _what_ran(about: Mapping[str, Any]) -> str:
    """A comment that names what a call's defaults stood for."""
    if "options" not in about:  # only a command has defaults to hide behind
        return ""
    named = [f"{key}={about[key]!r}" for key in _PINNED if about.get(key) is not None]
    return f"# This ran with {', '.join(named)}.\n" if named else ""


def _pinned(line: str, command: str, about: Mapping[str, Any]) -> str:
    """The command line with the model, its commit, the data and the seed spelt out, and without --out.

    Defaults and a hub's main branch can change, and the run's own folder would be refused.
    """
    try:
        words = shlex.split(line)
    except ValueError:
        return line
    options, pins = about.get("options"), {}
    if isinstance(options, Mapping) and "runs" not in options:
        pins = {f"--{key}": str(about[key]) for key in _PINNED if about.get(key) is not None}
        # A study's default data has a size and parts of its own, which naming it would change.
        if "data" in options or command not in _COMMANDS:
            pins.pop("--data", None)
            pins |= {"--data": options["data"]} if isinstance(options.get("data"), str) else {}
        if isinstance(options.get("model"), str) and "--model" in pins:
            pins["--model"] = options["model"]
    return shlex.join(with_flags(words, {"--out": None, **pins}))


def with_flags(words: Sequence[str], values: Mapping[str, str | None]) -> list[str]:
    """A command line in which these flags have these values, and those set to None are gone."""
    flags = set(values)
    kept = [w for w, before in zip(words, ["", *words], strict=False) if not flags & {w.partition("=")[0], before}]
    return [*kept, *(word for name, value in values.items() if value is not None for word in (name, value))]
