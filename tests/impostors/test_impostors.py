"""Every check is failed by its impostor and passed by its twin. `table.py` measures how often."""

import pytest

from metaprobe.commands import audit
from metaprobe.studies.catalog import STUDIES
from metaprobe.training.catalog import METHODS
from tests.impostors.worlds import WORLDS

DESCRIPTIVE = {"auroc.probe.within", "capability_ratio"}  # they have no verdict
SAME_CODE = {"gap.facts": "gap", "gap.sums": "gap"}


def test_every_check_has_an_impostor_and_a_twin():
    declared = {f"study {name}": STUDIES.module(name).CHECKS for name in STUDIES.summaries()}
    declared["train"] = [check for name in METHODS.summaries() for check in METHODS.module(name).CHECKS]
    declared["audit"] = audit.CHECKS
    wanted = {(command, SAME_CODE.get(c, c)) for command in declared for c in declared[command] if c not in DESCRIPTIVE}
    twins = {(world.command, check) for world in WORLDS for check in world.twin_of}
    impostors = {(world.command, check) for world in WORLDS for check in world.impostor_of}
    assert wanted <= twins == impostors


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS, ids=lambda world: f"{world.command}, {world.checks[0]}, {world.story[:24]}")
def test_twins_pass_and_impostors_do_not(world):
    """One impostor in twenty may pass by chance, and one twin in five may not. A fault shows at every seed."""
    suspects = set(world.checks)
    for seed in range(3):
        findings = world.run(seed)
        assert [check for check in world.checks if findings[check].low is None] == []
        suspects = {c for c in suspects if (findings[c].verdict == "supported") != (c in world.twin_of)}
        if not suspects:
            break
    assert not suspects
