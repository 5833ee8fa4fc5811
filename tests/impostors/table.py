"""How often each check's impostor and twin pass: `python -m tests.impostors.table` prints the table of the docs."""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

from tests.impostors.worlds import WORLDS


def verdicts(number, seed):
    """Of one world's checks. A check that is missing is an error, and is never counted as failed."""
    findings = WORLDS[number].run(seed)
    return {check: findings[check].verdict for check in WORLDS[number].checks}


def rows(runs):
    """In Markdown, one for each impostor of each check. `runs` has each world's verdicts, by its number."""

    def passed(number, check):
        return f"{sum(run[check] == 'supported' for run in runs[number])} of {len(runs[number])}"

    for command, numbers in groupby(sorted(runs, key=lambda n: WORLDS[n].command), lambda n: WORLDS[n].command):
        numbers = list(numbers)
        twins = {check: number for number in numbers for check in WORLDS[number].twin_of}
        for number in numbers:
            for i, check in enumerate(WORLDS[number].impostor_of):
                story = "the same" if i else WORLDS[number].story
                yield f"| `{command}` | `{check}` | {story} | {passed(number, check)} | {passed(twins[check], check)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="Seeds for each model.")
    parser.add_argument("--first-seed", type=int, default=100, help="Lower ones serve the tests.")
    parser.add_argument("--log", type=Path, default="impostors.jsonl", help="Finished runs are kept here, and reused.")
    parser.add_argument("commands", nargs="*", help="Such as 'audit' or 'study steps'. By default, all.")
    flags = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    chosen = [number for number, world in enumerate(WORLDS) if world.command in (flags.commands or [world.command])]
    names = {
        number: f"{WORLDS[number].command}: {' '.join(WORLDS[number].checks)}: {WORLDS[number].story}"
        for number in chosen
    }
    wanted = [(number, seed) for seed in range(flags.first_seed, flags.first_seed + flags.runs) for number in chosen]
    lines = flags.log.read_text().splitlines() if flags.log.exists() else []
    done = {(name, seed): run for name, seed, run in map(json.loads, lines)}
    missing = [(number, seed) for number, seed in wanted if (names[number], seed) not in done]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool, flags.log.open("a") as log:
        for (number, seed), run in zip(missing, pool.map(verdicts, *zip(*missing, strict=True)), strict=False):
            done[names[number], seed] = run
            print(json.dumps([names[number], seed, run]), file=log, flush=True)
    print("| command | check | the impostor is a model that | impostor passes | twin passes |\n" + "|---" * 5 + "|")
    print(*rows({n: [done[names[n], seed] for number, seed in wanted if number == n] for n in chosen}), sep="\n")
