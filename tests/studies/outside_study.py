"""Does the model hedge when it is wrong, and could it have known?"""

import metaprobe as mp

CHECKS = {"hedges": "Does it hedge more when it is wrong?", "knows": "Do its activations tell when it is wrong?"}


def run(study: mp.Study, *, at: str = "last"):
    answers = study.answer(study.task("facts", 200), behavior="hedging").answered
    hedged = [reply.reading.hedge for reply in answers]
    gap = mp.stats.rate_gap(hedged, answers.wrong, answers.groups)
    study.claim("hedges", mp.stats.decide(gap, "rate"), f"The rates differ by {gap}.")
    auroc = study.probe(answers, at).auroc
    study.claim("knows", mp.stats.above_chance(auroc), f"A cross-fitted probe has AUROC {auroc}.")
    study.table("Evidence", "With 95% intervals.", ["Measure", "Estimate"], [["Gap", gap], ["AUROC", auroc]])
