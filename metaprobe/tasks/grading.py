from metaprobe.grading.grade import answer_key, extract_answer, grade  # noqa: F401
