"""`metaprobe features`: search SAE latents for known-entity and uncertainty signals, and test what they drive."""

from typing import Any

from metaprobe import provenance
from metaprobe.answers import answer, answerable
from metaprobe.causal.design import Design
from metaprobe.commands.features import causal, report, search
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
    sources = search.sources(model, options.sae, options.layers)
    task = (
        items
        if isinstance(items, Task)
        else Task(items.name, "questions", [e.plain_question() for e in items.entities])
    )
    task = answerable(steered, task, ["last"], asking, options.skip_long)
    if isinstance(items, Task):
        items = task = answerable(model, task, ["last"], asking, options.skip_long)

    with model.stage("Finding features"):
        ordinary = None if texts is None else passages(model, texts, options.corpus_tokens, seed)
        setup = _set_up(model, items, sources, asking)
        corpus = [sources.lead + text for text in ordinary or passages(model, None, options.corpus_tokens, seed)]
        searched = search.search(model, setup, corpus, recipe, seed)
        builder = ResultBuilder(rows=[searched.answers.to_frame()], warnings=list(searched.answers.warnings))
        builder.note(*searched.answers.notes)
        report.report(builder, searched, steered)
        directions = report.directions(searched, model)
        if options.n_items:
            causal.test(builder, searched, directions, steered, task, design, options.patch_map, asking)
    report.report_quality(builder, searched)
    about = provenance.of_answers(searched.answers) | {"data": items.name}
    about |= {"chat_model": None if options.chat_model is None else steered.name}
    about |= {"corpus": "given" if texts else "written by the model", "corpus_tokens": sum(searched.token_counts)}
    about |= {"sae": [source.name for source in sources.each]}
    about |= {"sae_recipe": vars(recipe) if options.sae is None else None}
    builder.provenance = about | builder.provenance
    builder.artifacts |= report.artifacts(searched, directions)
    return builder.result("features", f"Latents of {model.name} on {items.name}")


def _read(options: FeaturesOptions) -> Entities | Task:
    if entities := entities_in(options.data, options.columns, options.encoding):
        return entities.sample(options.limit, options.seed)
    task = selection.to_answer(read_task(options.data, **options.reading, seed=options.seed))
    return selection.by_id(read_task(task, limit=options.limit, seed=options.seed))


def _set_up(model: Model, items: Entities | Task, sources: search.Sources, asking: dict[str, Any]) -> search.Search:
    """Have the model answer, and gather the activations to search."""
    site, layers, seed = sources.site, sources.layers, asking["seed"]
    if isinstance(items, Task):
        answers = answer(model, items, record=["last"], site=site, layers=layers, **asking)
        return search.Search(sources, answers, {"answers": subjects.of_answers(answers, site)})
    answers = subjects.quiz(model, items, site, layers, seed, asking.get("grader"))
    labels = subjects.label_entities(items, answers)
    named = subjects.of_entities(model, items, labels, site, layers, sources.lead, seed)
    return search.Search(sources, answers, {"entities": named, "answers": subjects.of_answers(answers, site)}, labels)
