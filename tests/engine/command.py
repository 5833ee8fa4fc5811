"""`metaprobe` with small batches and no figures, logging the size of each batch that it computes to LOG.RANK.

With DIE_AT=N, the process is killed halfway through writing its Nth shard.
"""

import gc
import os
import signal
from itertools import count
from pathlib import Path

BUDGET = (200, 64)

if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py, and before the imports, which it shortens most
    from metaprobe.cli import main
    from metaprobe.engine import batching, schedule
    from metaprobe.report import page

    batching.BUDGETS["cpu"] = BUDGET
    page.to_svg = lambda figure: b""
    run_batch, replace, writes = schedule.run_batch, Path.replace, count(1)

    def logged(runner):
        with open(f"{os.environ['LOG']}.{os.environ.get('RANK', 0)}", "a") as log:
            print(len(runner.rows), file=log)
        return run_batch(runner)

    def dying(path, target):
        if next(writes) == int(os.environ.get("DIE_AT", 0)):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)

    schedule.run_batch, Path.replace = logged, dying
    main()
