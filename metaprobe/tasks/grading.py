from metaprobe.grading.grade import answer_key, extract_answer, grade, grade_item  # noqa: F401
