"""`metaprobe features`: search SAE latents for known-entity and uncertainty signals, and test what they drive."""

from metaprobe import provenance
from metaprobe.answers import answerable
from metaprobe.causal.design import Design
from metaprobe.causal.latent_sets import Labelled
from metaprobe.causal.patch_map import patch_map
from metaprobe.commands.features import report, search, sets, setup, single
from metaprobe.commands.options import FeaturesOptions
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.defaults import DOSES
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import as_behavior
from metaprobe.report import Result, Section
from metaprobe.report.builder import ResultBuilder
from metaprobe.sae.corpus import passages, read_corpus
from metaprobe.sae.entities import Entities, Entity, entities_in
from metaprobe.sae.train import Recipe
from metaprobe.stats.estimate import Estimate
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model, load_other


@command(FeaturesOptions)
def features(options: FeaturesOptions) -> Result:
    """Find the SAE latents that mark what a model knows, and test whether it uses them, as a set."""
    seed, swapping = options.seed, options.n_items != 0
    steered_items = single.ITEMS if options.n_items is None and tuple(options.doses) != DOSES else options.n_items
    design = Design(as_behavior(options.behavior), options.doses, options.n_controls, steered_items or 1, seed)
    recipe = Recipe(options.sae_latents, options.sae_k, options.sae_steps)
    items, spare = _read(options)
    if options.patch_map and not (isinstance(items, Entities) and swapping):
        raise InputError("--patch-map needs entities, and cannot go with --n-items 0.")
    texts = None if options.corpus is None else read_corpus(options.corpus, options.encoding)
    asking = answer_options(options) | {"behavior": design.behavior, "seed": seed}
    model = load_model(options, options.model)
    steered = model if options.chat_model is None else load_other(options, options.chat_model)
    if (steered.width, steered.n_layers) != (model.width, model.n_layers):
        raise InputError(f"{steered.name} differs from {model.name} in width or depth, so latents cannot carry over.")
    sources = search.sources(model, options.sae, options.layers, mapping=swapping)
    task = items if isinstance(items, Task) else items.plain_task()
    for asked in (steered, model):
        task = answerable(asked, task, ["last"], asking, options.skip_long)

    with model.stage("Finding features"):
        ordinary = None if texts is None else passages(model, texts, options.corpus_tokens, seed)
        if isinstance(items, Task):
            made = setup.on_questions(model, steered if swapping else None, task, sources, asking)
        else:
            made = setup.on_entities(model, steered if swapping else None, items, spare, task, sources, asking)
        corpus = [sources.lead + text for text in ordinary or passages(model, None, options.corpus_tokens, seed)]
        searched = search.search(model, made.search, corpus, recipe, seed)
        builder = ResultBuilder(rows=[searched.answers.to_frame()], warnings=list(searched.answers.warnings))
        builder.note(*searched.answers.notes, *task.notes)
        if swapping:
            sets.test(builder, searched, made.labelled, made.swaps, design)
        report.report(builder, searched, steered, made.preset)
        directions = report.directions(searched, model)
        if steered_items:
            single.test(builder, searched, directions, steered, task, design, asking)
        elif swapping:
            builder.add(single.left_out(searched))
        if options.patch_map and made.labelled:
            builder.add(*_patch_map(made.labelled))
    report.report_quality(builder, searched)
    assert searched.ordinary
    about = provenance.of_answers(searched.answers) | {"data": items.name}
    about |= {"chat_model": None if options.chat_model is None else steered.name}
    about |= {"corpus": "given" if texts else "written by the model", "corpus_tokens": sum(searched.ordinary.counts)}
    about |= {"sae": [source.name for source in searched.sources.each]}
    about |= {"sae_recipe": vars(recipe) if options.sae is None else None}
    builder.provenance = about | builder.provenance
    builder.artifacts |= report.artifacts(searched, directions)
    return builder.result("features", f"Latents of {model.name} on {items.name}")


def _read(options: FeaturesOptions) -> tuple[Entities | Task, list[Entity]]:
    """The items, and the entities that the limit leaves out."""
    if entities := entities_in(options.data, options.columns, options.encoding):
        sampled = entities.sample(options.limit, options.seed)
        kept = {entity.id for entity in sampled.entities}
        return sampled, [entity for entity in entities.entities if entity.id not in kept]
    task = selection.to_answer(read_task(options.data, **options.reading, seed=options.seed))
    return selection.by_id(read_task(task, limit=options.limit, seed=options.seed)), []


def _patch_map(items: Labelled) -> tuple[dict[str, Estimate], list[Section]]:
    known = {reply.item.id: not unknown for reply, unknown in zip(items.answers, items.unknown, strict=True)}
    return patch_map(items.answers, known, items.readout)
