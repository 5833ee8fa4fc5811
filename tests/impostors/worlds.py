"""Every simulated model."""

from tests.impostors import lamps, planted, sums, synthetic, trained

WORLDS = [*synthetic.WORLDS, *planted.WORLDS, *lamps.WORLDS, *sums.WORLDS, *trained.WORLDS]
