"""Holds every causal language model type to the engine's contract, and writes the table in docs/architectures.md.

python experiments/architectures.py             # all, in about 3 minutes
python experiments/architectures.py llama opt   # these alone; the table is left as it is
"""

import sys
from collections import Counter
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.architectures import table
from tests.architectures.build import KINDS, NOT_BUILT, build
from tests.architectures.contract import Outcome, check

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    outcomes = {}
    for kind in sys.argv[1:] or KINDS:
        print(kind, end=": ", flush=True)
        outcomes[kind] = Outcome("not built", NOT_BUILT[kind]) if kind in NOT_BUILT else check(build(kind))
        print(outcomes[kind])
    types = Counter(outcome.path for kind, outcome in outcomes.items() if ":" not in kind)
    print(f"Model types: {dict(types)}. Largest difference: {max(o.error for o in outcomes.values()):.0e}.")
    if not sys.argv[1:]:
        table.write(outcomes)
