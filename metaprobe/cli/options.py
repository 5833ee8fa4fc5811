"""The flags that commands share."""

from typing import Annotated

from typer import Option

from metaprobe.errors import InputError

Model = Annotated[str, Option(help="A causal language model's hub name or folder.")]
Data = Annotated[str | None, Option(help="A bundled task, a file or a hub dataset; several, joined by commas.")]
Out = Annotated[str | None, Option(help="The run folder. By default, a new one under runs/.")]
Limit = Annotated[int | None, Option(help="Use a random sample of this many items.")]
Seed = Annotated[int, Option(min=0, help="The seed of samples, splits and controls.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default, the best there is.")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads the model over several GPUs.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default float32 on a CPU, else as saved.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Cache = Annotated[bool, Option(help="Keep finished batches on disk, to resume and reuse.")]
Thinking = Annotated[str | None, Option(metavar="on|off", help="For models that can think between tags.")]

Columns = Annotated[str | None, Option(help="Which column holds which field, as in text=Question,answers=Gold.")]
Group = Annotated[str | None, Option(help="The column whose equal values never straddle a split.")]
Encoding = Annotated[str, Option(help="The encoding of text files.")]

Behavior = Annotated[str, Option(metavar="refusal|hedging|stopping", help="The primary outcome, and its prompt.")]
System = Annotated[str | None, Option(help="Your own system line.")]
Demonstrations = Annotated[
    str | None, Option(help="A file of your own questions and replies to show first, or 'none'.")
]
MaxNewTokens = Annotated[int | None, Option(min=1, help="The cap on a reply. By default, set by the kind of task.")]
Grader = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Yours, as f(response, answers) -> bool.")]
Classifier = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Yours, like mp.classify_behavior.")]
StopMeasure = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Yours, as f(reply, clean) -> bool.")]
GraderModel = Annotated[str | None, Option(help="A judge model that compares replies with the reference answer.")]
ClassifierModel = Annotated[str | None, Option(help="A judge model that labels refusals and hedges.")]

Direction = Annotated[str | None, Option(help="The folder of a saved direction, or of the run that holds it.")]
EditAt = Annotated[
    str | None, Option(help="Where to edit: subject, question_end, question, closing, last or an index.")
]
Layers = Annotated[str | None, Option(help="The layers to probe, as in 8,12,16 or 8-20. By default, all.")]
Doses = Annotated[str, Option(help="Steering strengths, in mean activation norms. Each runs in both signs.")]
Controls = Annotated[int, Option(help="How many random directions, and as many shuffled-label ones.")]
Items = Annotated[int | None, Option(help="Test this many held-out items. By default, all.")]
MaxError = Annotated[float | None, Option(help="Certify that at most this share of the monitor's answers are wrong.")]


def place(text: str | None) -> str | int | None:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} takes numbers joined by commas, not {text!r}.") from None


def layer_list(text: str | None) -> list[int] | None:
    if text is None:
        return None
    found: list[int] = []
    for part in text.replace(" ", "").split(","):
        first, dash, last = part.partition("-") if not part.startswith("-") else (part, "", "")
        if not (first.removeprefix("-").isdecimal() and (not dash or last.isdecimal())) or len(last) > 4:
            raise InputError(f"--layers takes numbers and ranges, as in 8,12,16 or 8-20, not {text!r}.")
        found += range(int(first), int(last or first) + 1)
    return list(dict.fromkeys(found))
