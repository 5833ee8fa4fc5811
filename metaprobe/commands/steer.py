"""`metaprobe steer`: the causal checks alone, on a given direction."""

from dataclasses import replace

from metaprobe.answers import answer, answerable
from metaprobe.causal.design import Design, check_direction, check_origin
from metaprobe.causal.intervene import intervene, placed
from metaprobe.commands.options import SteerOptions
from metaprobe.commands.screening import as_fitted, screen
from metaprobe.direction import CONTRAST
from metaprobe.grading.behaviors import as_behavior
from metaprobe.report import Result
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model


@command(SteerOptions)
def steer(options: SteerOptions) -> Result:
    """Have the model answer items that a direction has not seen, and then `mp.intervene` on them.

    The items need reference answers only for the test of use. Steering needs none.
    """
    behavior, seed = as_behavior(options.behavior), options.seed
    design = Design(behavior, options.doses, options.n_controls, options.n_items, seed)
    direction = placed(options.direction, options.at, options.layer, options.together)
    data = design.default_data if options.data is None else options.data
    task = selection.to_test(data, direction, options, need_answers=False)
    asking = as_fitted(options.direction, task, behavior) | answer_options(options)
    model = load_model(options, selection.model_for(options.model, direction))
    if options.model is None:
        check_origin(direction, model)
    direction = check_direction(model, direction, behavior)
    model.layers(options.layer, direction.site)
    task = answerable(model, task, [direction.at], asking | {"behavior": behavior}, options.skip_long)
    with model.stage("Steering"):
        # The trial seeks a prompt under which the behaviour varies, which a swap needs and steering does not.
        swaps = direction.target != CONTRAST and (task.kind == "statements" or bool(task[0].answers))
        trial = screen(model, task, behavior, seed, asking) if swaps else None
        asking |= trial.options if trial else {}
        answers = answer(model, task, behavior=behavior, seed=seed, record=[direction.at], **asking)
        result = intervene(
            model,
            answers,
            direction,
            options.doses,
            layer=options.layer,
            together=options.together,
            n_controls=options.n_controls,
            n_items=options.n_items,
            seed=seed,
        )
    if trial is None:
        return result
    return replace(
        result, provenance=result.provenance | trial.describe(), warnings=[*trial.warnings, *result.warnings]
    )
