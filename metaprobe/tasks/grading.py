from metaprobe.grading.grade import answer_key, extract_answer, grade, grade_item, long_answers_warning  # noqa: F401
