from metaprobe.grading.classify import ReplyLabels as Behavior  # noqa: F401
from metaprobe.grading.classify import classify_behavior, is_degenerate  # noqa: F401
