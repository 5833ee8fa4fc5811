"""`metaprobe features`: search SAE latents for known-entity and uncertainty signals, and test what they drive."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from metaprobe import provenance
from metaprobe.answers import answer, check_answerable
from metaprobe.causal.experiment import DOSES, Design
from metaprobe.commands.features import causal as features_causal
from metaprobe.commands.features import report as features_report
from metaprobe.commands.features import search as features_search
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.calls import reproducible
from metaprobe.sae import subjects
from metaprobe.sae.corpus import passages, read_corpus
from metaprobe.sae.entities import BUNDLED, Entities, entities_in
from metaprobe.sae.train import Recipe
from metaprobe.studies import selection


@reproducible
def features(
    model: Any = DEFAULT_MODEL,
    data: Any = BUNDLED,
    *,
    sae: Any = None,
    layers: int | Sequence[int] | None = None,
    corpus: str | Path | Sequence[str] | None = None,
    corpus_tokens: int = 16384,
    sae_latents: int = Recipe.latents,
    sae_k: int = Recipe.k,
    sae_steps: int = Recipe.steps,
    chat_model: Any = None,
    behavior: str = "refusal",
    doses: Sequence[float] = DOSES,
    n_controls: int = 19,
    n_items: int = 24,
    patch_map: bool = False,
    limit: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    **asking: Any,
) -> Result:
    """Find known and unknown latents on entities, and an uncertainty latent on entities or questions.

    `sae` is what `mp.load_sae` takes, or a list of those; `{layer}` in a name stands for each of `layers`. With none, a
    TopK SAE is trained at each of `layers`. The latents are tested on `chat_model` if there is one, and not at all if
    `n_items` is 0. With `out`, the run is saved there. Further options go to `mp.answer`.
    """
    selection.check_out(out)
    design, recipe = Design(behavior, doses, n_controls, n_items or 1, seed), Recipe(sae_latents, sae_k, sae_steps)
    items = _read(data, limit, seed)
    if patch_map and not (isinstance(items, Entities) and n_items):
        raise InputError("--patch-map needs entities, and --n-items above 0.")
    texts = None if corpus is None else read_corpus(corpus)
    model = load(model)
    steered = model if chat_model is None else load(chat_model)
    if (steered.width, steered.n_layers) != (model.width, model.n_layers):
        raise InputError(f"{steered.name} differs from {model.name} in width or depth, so latents cannot carry over.")
    sources = features_search.sources(model, sae, layers)
    asking |= {"behavior": behavior, "seed": seed}
    task = (
        Task(items.name, "questions", [e.plain_question() for e in items.entities])
        if isinstance(items, Entities)
        else items
    )
    check_answerable(steered, task, ["last"], asking)

    with model.stage("Finding features"):
        ordinary = None if texts is None else passages(model, texts, corpus_tokens, seed)
        found = _search(model, items, sources, ordinary, corpus_tokens, recipe, asking)
        more = ResultBuilder()
        features_report.report(more, found, steered)
        directions = features_report.directions(found, model)
        if n_items:
            features_causal.test(more, found, directions, steered, task, design, patch_map, asking)
    features_report.report_quality(more, found)
    about = provenance.of_answers(found.answers) | {"data": items.name, "chat_model": chat_model and steered.name}
    about |= {"corpus": "given" if texts else "written by the model", "corpus_tokens": sum(found.token_counts)}
    about |= {"sae": [source.name for source in sources.each], "sae_recipe": vars(recipe) if sae is None else None}
    artifacts = features_report.artifacts(found, directions)
    title = f"Latents of {model.name} on {items.name}"
    result = Result(
        "features", title, about, {}, [], [], found.answers.to_frame(), found.answers.warnings, (), artifacts
    )
    return selection.finish(more.to(result), model, out)


def _read(data: Any, limit: int | None, seed: int) -> Entities | Task:
    if entities := entities_in(data, None, "utf-8"):
        return entities.sample(limit, seed)
    return selection.by_id(read_task(selection.to_answer(read_task(data)), limit=limit, seed=seed))


def _search(
    model: Model,
    items: Entities | Task,
    sources: features_search.Sources,
    ordinary: list[str] | None,
    tokens: int,
    recipe: Recipe,
    asking: dict[str, Any],
) -> features_search.Found:
    site, layers, seed = sources.site, sources.layers, asking["seed"]
    if isinstance(items, Entities):
        answers = subjects.quiz(model, items, site, layers, seed, asking.get("grader"))
        labels = subjects.label_entities(items, answers)
        named = subjects.of_entities(model, items, labels, site, layers, sources.lead, seed)
        found = features_search.Found(sources, answers, {"entities": named}, labels)
    else:
        answers = answer(model, items, record=["last"], site=site, layers=layers, **asking)
        found = features_search.Found(sources, answers, {})
    found = replace(found, subjects=found.subjects | {"answers": subjects.of_answers(answers, site)})
    texts = [sources.lead + text for text in ordinary or passages(model, None, tokens, seed)]
    return features_search.search(model, found, texts, recipe, seed)
