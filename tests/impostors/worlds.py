"""Every simulated model."""

from tests.impostors import lamps, planted, spans, sums, synthetic, trained

WORLDS = [*synthetic.WORLDS, *planted.WORLDS, *spans.WORLDS, *lamps.WORLDS, *sums.WORLDS, *trained.WORLDS]
