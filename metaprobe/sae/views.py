"""Sentences, figures and tables about latents."""

from collections.abc import Mapping, Sequence

from metaprobe import stats
from metaprobe.report import Chart, Check, Figure, Highlights, Section, Series, Table
from metaprobe.report.build import by_verdict, forest
from metaprobe.report.text import qualified_label
from metaprobe.sae.assess import HEADLINES
from metaprobe.sae.scan import TOP, Latent, Ranking
from metaprobe.sae.search import FIRES
from metaprobe.sae.subjects import Subject
from metaprobe.sae.traits import TRAITS
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_FIRES_ON = {"error": "wrong answers", "correct": "right answers"}  # the other targets are kinds of entity


def label(latent: Latent) -> str:
    return f"latent {latent.index} of layer {latent.layer}"


def question(name: str, findings: Findings) -> Check:
    """For the main finding of the search for this kind of latent."""
    dense = findings.get(f"{HEADLINES[name]}.dense")
    against = "a probe of the whole activation" + (f" ({dense.value:.2f})" if dense and dense.value is not None else "")
    if name == "uncertainty":
        claim = "have a single latent that tracks its errors"
        return Check("Does one latent tell wrong answers from right ones?", "held-out AUROC", against, claim)
    unit = "gap in how often it fires on the two classes, in the worst type of entity"
    claim = f"have a latent that marks {name} entities"
    return Check(f"Does one latent mark the entities that are {name} to the model?", unit, against, claim)


def sentence(name: str, ranking: Ranking | None, findings: Findings) -> str:
    check = findings[HEADLINES[name]]
    if ranking is None or check.value is None:
        return f"No {name} latent could be tested. {check.reason}"
    best = ranking.latents[0]
    marks = "marks " + _FIRES_ON.get(best.target, f"{best.target} entities")
    opening = by_verdict(
        check, f"A latent {marks}", f"No latent was found that {marks}", f"It is unclear whether a latent {marks}"
    )
    dense = findings[f"{HEADLINES[name]}.dense"].value or 0
    if name == "uncertainty":
        return f"{opening}: {label(best)} has a held-out AUROC of {check.value:.2f}, and a dense probe {dense:.2f}."
    failed = any(e.verdict in ("not_supported", "inconclusive") for e in _beyond(HEADLINES[name], findings).values())
    traits = check.reason if failed and (check.low or 0) > 0 else ""
    return (
        f"{opening}: {label(best)} separates held-out ones by {check.value:.2f} in its worst type, and a dense probe "
        f"by {dense:.2f}. {traits}"
    ).strip()


def _beyond(key: str, findings: Findings) -> dict[str, Estimate]:
    return {trait: findings[name] for trait in TRAITS if (name := f"{key}.beyond.{trait}") in findings}


def traits_table(what: str, beyond: Findings) -> Table:
    """Whether `what`, a latent or a set, separates held-out entities that are alike in each trait."""
    caption = (
        "The AUROC among held-out entities of one type whose names have as many tokens, are about as probable to the "
        "model, or lie in one country."
    )
    rows = [[trait, str(e), e.n, e.verdict and qualified_label(e), e.reason] for trait, e in beyond.items()]
    columns = ["Alike in", "AUROC", "n", "Verdict", "Why"]
    return Table(f"Does the {what} track more than a trait?", caption, columns, rows)


def _rates_table(latent: Latent, subject: Subject) -> Table:
    contrast, fires = subject.contrast, latent.values > FIRES
    rows = [
        [kind, *(str(stats.rate(fires[among & (contrast.labels == known)])) for known in (True, False))]
        for kind in contrast.used_types
        for among in [contrast.test & (contrast.types == kind)]
    ]
    caption = "On held-out entities, in the question that they are steered in."
    return Table("How often the best latent fires", caption, ["Type", "Known", "Unknown"], rows)


def latent_section(name: str, ranking: Ranking, subject: Subject, findings: Findings) -> Section:
    key, best = HEADLINES[name], ranking.latents[0]
    entities = name != "uncertainty"
    measure = "separation" if entities else "Welch's t"
    text = (
        "Separation is the difference between the two classes in how often a latent fires, in the type where "
        "that is lowest. Latents that fire on 2% of ordinary text or more are left out."
        if entities
        else "Latents are ranked by Welch's t between wrong and right answers, in the topic where it is weakest."
    )
    p = findings[f"null.{name}"].p
    text += (
        f" On the training items the best scores {best.score:.2f}. Under {len(ranking.null)} shuffles of the labels "
        f"the best of all latents scores {max(ranking.null.max(), 0):.2f} at most (p = {p:.3f})."
    )
    rows = {"best latent": findings[key]}
    by_type = f"{key}.type."
    rows |= {f"… on type {n.removeprefix(by_type)}": e for n, e in findings.items() if n.startswith(by_type)}
    others = {"… on the name alone": "name_alone", "… in the chat model": "chat_model"}
    others["several latents together"] = "together"
    rows |= {words: findings[f"{key}.{end}"] for words, end in others.items() if f"{key}.{end}" in findings}
    rows["dense probe"] = findings[f"{key}.dense"]
    axis, chance = ("Separation", 0.0) if entities else ("AUROC", 0.5)
    held_out = forest("Held out", "With 95% intervals.", axis, rows, controls=["dense probe"], reference=chance)
    figures: list[Figure] = [held_out]
    by_layer = {latent.layer: latent.score for latent in reversed(ranking.latents)}
    if len(by_layer) > 1:
        series = [Series("best latent", sorted(by_layer), [by_layer[layer] for layer in sorted(by_layer)])]
        caption = "On the training items, where the choice is made."
        figures.append(Chart("By layer", caption, "Layer", measure.capitalize(), series))
    top = list(enumerate(ranking.latents[:TOP], 1))
    columns = ["Latent", f"Training {measure}", "Held-out separation" if entities else "Held-out AUROC"]
    columns += ["Fires on text", "With token probability", "With length"]
    table = [
        [label(latent), latent.score, str(findings[f"{key}.top{rank}"]), f"{latent.frequency:.2%}"]
        + [str(findings[f"correlation.{name}.top{rank}.{confound}"]) for confound in ("token_probability", "length")]
        for rank, latent in top
    ]
    caption = "The last two are rank correlations on held-out items, with the mean log-probability of the "
    caption += "name's tokens and with their number." if entities else "reply and the subject's or question's length."
    about = "Its strongest items, then ordinary text."
    shown = [Highlights(label(latent).capitalize(), about, latent.examples, latent.link) for _, latent in top]
    tables = [Table("Top latents", caption, columns, table)]
    if entities:
        tables += [_rates_table(best, subject), traits_table("best latent", _beyond(key, findings))]
    return Section(f"The {name} latent", text, figures, tables, shown)


def quality_section(names: Sequence[str], assessed: Sequence[Findings]) -> Section:
    measures = {
        "variance_explained.text": "Variance explained, text",
        "variance_explained.task": "Variance explained, task",
        "l0.text": "L0, text",
        "l0.task": "L0, task",
        "dead": "Dead",
        "loss": "Loss",
        "loss_added": "Loss added",
    }
    rows = [[name, *(findings[key].value for key in measures)] for name, findings in zip(names, assessed, strict=True)]
    caption = (
        "On held-out passages and items, first tokens aside. Dead: never fired on any text of this run. Loss added: "
        "the rise, in nats a token, when the reconstruction replaces the activation. Intervals are in the findings."
    )
    return Section("The SAEs", "", (), [Table("Quality", caption, ["SAE", *measures.values()], rows)])
