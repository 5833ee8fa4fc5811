"""`metaprobe features`: search SAE latents for known-entity and uncertainty signals, and test what they drive."""

from dataclasses import replace
from typing import Any

from metaprobe import provenance
from metaprobe.answers import answer, check_answerable
from metaprobe.causal.design import Design
from metaprobe.commands.features import causal as features_causal
from metaprobe.commands.features import report as features_report
from metaprobe.commands.features import search as features_search
from metaprobe.commands.options import FeaturesOptions
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import as_behavior
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.sae import subjects
from metaprobe.sae.corpus import passages, read_corpus
from metaprobe.sae.entities import Entities, entities_in
from metaprobe.sae.train import Recipe
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model, load_other


@command(FeaturesOptions)
def features(options: FeaturesOptions) -> Result:
    """Find known and unknown latents on entities, and an uncertainty latent on entities or questions, and test them."""
    seed = options.seed
    design = Design(as_behavior(options.behavior), options.doses, options.n_controls, options.n_items or 1, seed)
    recipe = Recipe(options.sae_latents, options.sae_k, options.sae_steps)
    items = _read(options)
    if options.patch_map and not (isinstance(items, Entities) and options.n_items):
        raise InputError("--patch-map needs entities, and --n-items above 0.")
    texts = None if options.corpus is None else read_corpus(options.corpus, options.encoding)
    asking = answer_options(options) | {"behavior": design.behavior, "seed": seed}
    model = load_model(options, options.model)
    steered = model if options.chat_model is None else load_other(options, options.chat_model)
    if (steered.width, steered.n_layers) != (model.width, model.n_layers):
        raise InputError(f"{steered.name} differs from {model.name} in width or depth, so latents cannot carry over.")
    sources = features_search.sources(model, options.sae, options.layers)
    task = (
        Task(items.name, "questions", [e.plain_question() for e in items.entities])
        if isinstance(items, Entities)
        else items
    )
    check_answerable(steered, task, ["last"], asking)

    with model.stage("Finding features"):
        ordinary = None if texts is None else passages(model, texts, options.corpus_tokens, seed)
        found = _search(model, items, sources, ordinary, options.corpus_tokens, recipe, asking)
        more = ResultBuilder()
        features_report.report(more, found, steered)
        directions = features_report.directions(found, model)
        if options.n_items:
            features_causal.test(more, found, directions, steered, task, design, options.patch_map, asking)
    features_report.report_quality(more, found)
    about = provenance.of_answers(found.answers) | {"data": items.name}
    about |= {"chat_model": None if options.chat_model is None else steered.name}
    about |= {"corpus": "given" if texts else "written by the model", "corpus_tokens": sum(found.token_counts)}
    about |= {"sae": [source.name for source in sources.each]}
    about |= {"sae_recipe": vars(recipe) if options.sae is None else None}
    artifacts = features_report.artifacts(found, directions)
    title = f"Latents of {model.name} on {items.name}"
    result = Result(
        "features", title, about, {}, [], [], found.answers.to_frame(), found.answers.warnings, (), artifacts
    )
    return more.to(result)


def _read(options: FeaturesOptions) -> Entities | Task:
    if entities := entities_in(options.data, options.columns, options.encoding):
        return entities.sample(options.limit, options.seed)
    task = selection.to_answer(read_task(options.data, **options.reading))
    return selection.by_id(read_task(task, limit=options.limit, seed=options.seed))


def _search(
    model: Model,
    items: Entities | Task,
    sources: features_search.Sources,
    ordinary: list[str] | None,
    tokens: int,
    recipe: Recipe,
    asking: dict[str, Any],
) -> features_search.Search:
    site, layers, seed = sources.site, sources.layers, asking["seed"]
    if isinstance(items, Entities):
        answers = subjects.quiz(model, items, site, layers, seed, asking.get("grader"))
        labels = subjects.label_entities(items, answers)
        named = subjects.of_entities(model, items, labels, site, layers, sources.lead, seed)
        found = features_search.Search(sources, answers, {"entities": named}, labels)
    else:
        answers = answer(model, items, record=["last"], site=site, layers=layers, **asking)
        found = features_search.Search(sources, answers, {})
    found = replace(found, subjects=found.subjects | {"answers": subjects.of_answers(answers, site)})
    texts = [sources.lead + text for text in ordinary or passages(model, None, tokens, seed)]
    return features_search.search(model, found, texts, recipe, seed)
