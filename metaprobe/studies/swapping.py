"""What a study reports of the interchange: its claim, its figures and its rows."""

from metaprobe.causal.cases import Cases, CaseTest
from metaprobe.causal.controls import beaten_controls
from metaprobe.causal.decision import METHOD_VERSION, SMALLEST_SHARE
from metaprobe.causal.use_views import brief, map_figure, swap_figure, swap_rows, where
from metaprobe.report.builder import ResultBuilder

CHECK = "used_by_model"


def free_tokens(cases: Cases) -> list[list[int]]:
    """For each case, the tokens of its question and forced reply, off the subject's whole span."""
    free = []
    for prompt in cases.model.encode(cases.prompts):
        taken = {0, *prompt.spans.get("subject", ())}
        free.append([p for p in (*prompt.spans["question"], *prompt.spans["response"]) if p not in taken])
    return free


def claim_use(builder: ResultBuilder, cases: Cases, test: CaseTest, behavior: str) -> None:
    """Claim `used_by_model`, with the other findings that the audit gives of a swap."""
    findings, direction, run = test.decision.findings, test.direction, test.interchange
    builder.add(findings)
    share = findings["mediated_share"]
    detail = (
        f"The log-odds of {behavior} are {brief(findings['swap.gap'])} higher on its failures. Swapping the whole "
        f"state at {where(direction)} moves them by {brief(findings['swap.full'])}, and one error direction by "
        f"{brief(findings['swap.direction'])}{'' if share.low is None else f', a share of {brief(share)}'}; "
        f"{beaten_controls('beats_random', findings)}."
    )
    builder.claim(CHECK, findings[CHECK], detail)
    text = (
        f"Each of {len(run.pairs)} held-out items was paired with a donor of the other outcome. It took the donor's "
        "whole activation, or only the donor's projection on the error direction. The token and the layers were chosen "
        "on validation items, by the whole state alone. The model counts as using the direction if that carries over "
        f"{SMALLEST_SHARE:.0%} of the whole state's effect and beats every control."
    )
    axis = f"Change in log-odds of {behavior}, toward the donor"
    figures = swap_figure(findings, run, direction, axis), map_figure(test.swap_map, axis)
    builder.section("Does the model use its error signal?", text, *figures)
    builder.rows += swap_rows(run, cases.outcomes.items, "log_odds")
    about = {"at": direction.at, "band": list(direction.band), "pairs": len(run.pairs)}
    builder.provenance |= {"method_version": METHOD_VERSION, "swap": about | {"outcome": test.decision.outcome}}
    if not run.pairs.same_topic:
        builder.warnings.append("Few items have a donor of their own kind, so the swap may carry their kind too.")
