"""`metaprobe steer`: the causal checks alone, on a saved direction."""

from dataclasses import replace

from metaprobe.answers import answer, check_answerable
from metaprobe.causal.experiment import Design, check_direction
from metaprobe.causal.intervene import intervene, moved
from metaprobe.commands.options import SteerOptions
from metaprobe.commands.screening import screen
from metaprobe.defaults import default_data
from metaprobe.direction import load_direction
from metaprobe.report import Result
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model


@command(SteerOptions)
def steer(options: SteerOptions) -> Result:
    """Have the model answer items that a direction has not seen, and test on them whether it uses the direction."""
    behavior, seed = options.behavior, options.seed
    Design(behavior, options.doses, options.n_controls, options.n_items, seed)
    direction = moved(load_direction(options.direction), options.at, options.layer)
    task = selection.to_test(default_data(behavior) if options.data is None else options.data, direction, options)
    asking = answer_options(options)
    model = load_model(options, selection.model_for(options.model, direction))
    direction = check_direction(model, direction, behavior)
    check_answerable(model, task, [direction.at], asking | {"behavior": behavior})
    with model.stage("Steering"):
        trial = screen(model, task, behavior, seed, asking)
        answers = answer(model, task, behavior=behavior, seed=seed, record=[direction.at], **asking | trial.options)
        result = intervene(
            model, answers, direction, options.doses, n_controls=options.n_controls, n_items=options.n_items, seed=seed
        )
    about, warnings = result.provenance | trial.describe(), [*trial.warnings, *result.warnings]
    return replace(result, provenance=about, warnings=warnings)
