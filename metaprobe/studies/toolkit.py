"""The helpers that a study may need besides `mp`, `metaprobe.stats` and `metaprobe.report`, under one import."""

# ruff: noqa: F401
from metaprobe.answers import gold_ids, reference
from metaprobe.causal.arms import steering
from metaprobe.causal.cases import Cases
from metaprobe.causal.controls import weakest
from metaprobe.causal.measure import log_odds
from metaprobe.confidence.judged import contexts, odds_of_false
from metaprobe.confidence.outputs import by_name, gold_logprobs, output_scores, span_scores
from metaprobe.confidence.prompt import DECISION, PERCENTAGE, SCALES, ConfidencePrompt, shown
from metaprobe.confidence.samples import majority, meaning, resample
from metaprobe.data.bundled import arithmetic
from metaprobe.data.grouping import split
from metaprobe.data.prompts import marked, question_text
from metaprobe.data.readers.traces import CONFIDENCE, STEPS, Trace
from metaprobe.data.readers.unanswerable import read_answerability
from metaprobe.direction import shuffle_labels
from metaprobe.engine.choices import choice_probabilities
from metaprobe.engine.model import Generation
from metaprobe.engine.prompts import find_parts
from metaprobe.engine.replies import final_text, given_ids, reply_ids
from metaprobe.grading.grade import answer_key, extract_answer
from metaprobe.grading.picks import stated_choice
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.monitor.triggers import against_never, against_random
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe, failures, inside, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.probes.surface import Surface, text_scores
from metaprobe.probes.topics import across_topics
from metaprobe.probes.tracking import agreement, gain_over
from metaprobe.stats.decisions import f1
from metaprobe.stats.inputs import clusters
from metaprobe.stats.ranks import point_auroc
from metaprobe.stats.splits import TEST, VALIDATION, stable_seed
from metaprobe.studies import chains, checks, step_table
from metaprobe.studies.charts import auroc_forest, binned_series, calibration_chart, tabulate, trend_chart
from metaprobe.studies.checkpoints import Checkpoints, exit_lead
from metaprobe.studies.claims import claim_follows, claim_readable, gap_at_equal_probability, probe_cases, surface
from metaprobe.studies.context import turns
from metaprobe.studies.multiple_choice import with_choices
from metaprobe.studies.offers import RARE, Demonstrations, Offer, bare_question, invite, require_both_choices
from metaprobe.studies.options import Execute, LargerModel, Secondary, Unanswerable, at_least, one_of, picked
from metaprobe.studies.probing import examples_after, require_both
from metaprobe.studies.redo import Redone, redo, step_monitors
from metaprobe.studies.replies import follow_ups, majority_vote, regraded, same_answer, token_counts
from metaprobe.studies.review import Review, parts_of
from metaprobe.studies.stated import Stated, probe_beats_words
from metaprobe.studies.steering import Arms, Readout, Target, direction_within, targets, to_steer
from metaprobe.studies.step_table import Step
from metaprobe.studies.sums import answer_some, hard_enough
