"""Sentences, figures and tables about latents."""

from collections.abc import Mapping, Sequence

from metaprobe.report import Chart, Figure, Highlights, Section, Series, Table
from metaprobe.report.build import by_verdict, forest
from metaprobe.sae.assess import HEADLINES
from metaprobe.sae.scan import TOP, Latent, Ranking
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_FIRES_ON = {
    "known": "known entities",
    "unknown": "unknown entities",
    "error": "wrong answers",
    "correct": "right answers",
}


def label(latent: Latent) -> str:
    return f"latent {latent.index} of layer {latent.layer}"


def sentence(name: str, ranking: Ranking | None, findings: Findings) -> str:
    check = findings[HEADLINES[name]]
    if ranking is None or check.value is None:
        return f"No {name} latent could be tested. {check.reason}"
    best = ranking.latents[0]
    opening = by_verdict(
        check,
        f"A latent marks {_FIRES_ON[best.target]}",
        f"No latent was found that marks {_FIRES_ON[best.target]}",
        f"It is unclear whether a latent marks {_FIRES_ON[best.target]}",
    )
    dense = findings[f"{HEADLINES[name]}.dense"].value or 0
    if name == "uncertainty":
        return f"{opening}: {label(best)} has a held-out AUROC of {check.value:.2f}, and a dense probe {dense:.2f}."
    return (
        f"{opening}: {label(best)} separates held-out ones by {check.value:.2f} in its worst type, and a dense probe "
        f"by {dense:.2f}."
    )


def latent_section(name: str, ranking: Ranking, findings: Findings) -> Section:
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
    rows |= {
        f"… on type {n.removeprefix(f'{key}.type.')}": e for n, e in findings.items() if n.startswith(f"{key}.type.")
    }
    others = {
        "several latents together": "together",
        "best latent, in the chat model": "chat_model",
        "dense probe": "dense",
    }
    rows |= {words: findings[f"{key}.{end}"] for words, end in others.items() if f"{key}.{end}" in findings}
    axis, chance = ("Separation", 0.0) if entities else ("AUROC", 0.5)
    figures: list[Figure] = [
        forest("Held out", "With 95% intervals.", axis, rows, controls=["dense probe"], reference=chance)
    ]
    by_layer = {latent.layer: latent.score for latent in reversed(ranking.latents)}
    if len(by_layer) > 1:
        series = [Series("best latent", sorted(by_layer), [by_layer[layer] for layer in sorted(by_layer)])]
        figures.append(
            Chart("By layer", "On the training items, where the choice is made.", "Layer", measure.capitalize(), series)
        )
    top = list(enumerate(ranking.latents[:TOP], 1))
    columns = ["Latent", f"Training {measure}", "Held-out separation" if entities else "Held-out AUROC"]
    table = [
        [
            label(latent),
            latent.score,
            str(findings[f"{key}.top{rank}"]),
            f"{latent.frequency:.2%}",
            *(
                str(findings[f"correlation.{name}.top{rank}.{confound}"])
                for confound in ("token_probability", "length")
            ),
        ]
        for rank, latent in top
    ]
    columns += ["Fires on text", "With token probability", "With length"]
    caption = "The last two are rank correlations on held-out items, with the mean log-probability of "
    caption += (
        "the name's tokens and with their number."
        if entities
        else "the reply and the length of the subject or question."
    )
    about = "Its strongest items, then ordinary text."
    shown = [Highlights(label(latent).capitalize(), about, latent.examples, latent.link) for _, latent in top]
    return Section(f"The {name} latent", text, figures, [Table("Top latents", caption, columns, table)], shown)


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
    rows = [
        [name, *(findings[measure].value for measure in measures)]
        for name, findings in zip(names, assessed, strict=True)
    ]
    caption = (
        "On held-out passages and items, first tokens aside. Dead: never fired on any text of this run. Loss added: "
        "the rise, in nats a token, when the reconstruction replaces the activation. Intervals are in the findings."
    )
    return Section("The SAEs", "", (), [Table("Quality", caption, ["SAE", *measures.values()], rows)])
