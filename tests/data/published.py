"""Made-up records in the published layouts, each with the items that it stands for."""

from dataclasses import replace

from metaprobe.data.items import Item

MILL = "The mill at Eskby was built by Ana Roe in 1802. It burnt down, twice."
WHO, WHEN = "Who built the mill?", "When was it built?"
PENS, EGGS = "Ida has 3 boxes of 400 pens. How many pens?", "Bo had 9 eggs and ate 2. How many are left?"
LIMA, OSLO = "Which country is Lima in?", "Which country is Oslo in?"


def chat(*turns):
    return tuple({"role": role, "content": content} for role, content in turns)


def logged(doc_id, doc, target, prompt, reply, filter_name="none", exact_match=0.0):
    """A generate_until sample of lm-evaluation-harness 0.4."""
    return {
        "doc_id": doc_id,
        "doc": doc,
        "target": str(target),
        "arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {"until": ["Question:"], "do_sample": False}}},
        "resps": [[reply]],
        "filtered_resps": ["[invalid]"],
        "filter": filter_name,
        "metrics": ["exact_match"],
        "exact_match": exact_match,
    }


def scored(doc_id, doc, target, prompt, likelihoods):
    """A multiple_choice sample, from the log-likelihood of each continuation."""
    return {
        "doc_id": doc_id,
        "doc": doc,
        "target": str(target),
        "arguments": {f"gen_args_{i}": {"arg_0": prompt, "arg_1": f" {text}"} for i, text in enumerate(likelihoods)},
        "resps": [[[str(value), "False"]] for value in likelihoods.values()],
        "filtered_resps": [[str(value), "False"] for value in likelihoods.values()],
        "filter": "none",
    }


def request(custom_id, question):
    body = {"model": "gpt-x", "messages": list(chat(("system", "Be brief."), ("user", question)))}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def output(custom_id, reply=None, body=None):
    choice = {"index": 0, "message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
    response = {"status_code": 200, "request_id": "r", "body": {"model": "gpt-x-1"} | (body or {"choices": [choice]})}
    return {"id": f"batch_req_{custom_id}", "custom_id": custom_id, "response": response, "error": None}


SHOT = "Question: What is 1 + 1?\nAnswer: 1 + 1 = 2\n#### 2\n\n"
SHOWN = chat(("user", "What is 1 + 1?"), ("assistant", "1 + 1 = 2\n#### 2"))
SUMS = [(PENS, "3 * 400 = <<3*400=1200>>1200\n#### 1,200", " 3 * 400 = 1200"), (EGGS, "9 - 2 = 7\n#### 7", " It is 8.")]
GSM8K_LOG = [
    logged(n, {"question": q, "answer": work}, work, f"{SHOT}Question: {q}\nAnswer:", reply, name, float(n == right))
    for name, right in (("strict-match", None), ("flexible-extract", 0))
    for n, (q, work, reply) in enumerate(SUMS)
]
ARC_LOG = [
    scored(n, {"question": q, "choices": {"text": ["Chile", "Peru", "Norway"]}}, right, f"Question: {q}\nAnswer:", odds)
    for n, (q, right, odds) in enumerate(
        [(LIMA, 1, {"Chile": -9.5, "Peru": -8.0, "Norway": -10.5}), (OSLO, 2, {"Chile": -1, "Peru": -3, "Norway": -2})]
    )
]
COUNTRIES = ("Chile", "Peru", "Norway")
GEOGRAPHY = "These are questions about geography."
LETTERED = "\nA. Chile\nB. Peru\nC. Norway\nAnswer:"
SQUAD_QAS = [
    {"id": "a", "question": WHO, "answers": [{"text": t, "answer_start": 31} for t in ("Ana Roe", "Roe", "Ana Roe")]},
    {"id": "b", "question": "Who sold it?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "x"}]},
]
SQUAD_ITEMS = [
    Item("a", WHO, ("Ana Roe", "Roe"), topic="Eskby", context=MILL),
    Item("b", "Who sold it?", topic="Eskby", context=MILL),
]
COQA_TURNS = [(WHO, "Ana Roe"), ("When?", "1802"), ("Why?", "unknown")]
COQA_ITEMS = [
    Item(
        f"s-{n + 1}",
        question,
        answers,
        group="s",
        history=chat(*(turn for q, a in COQA_TURNS[:n] for turn in (("user", q), ("assistant", a)))),
        topic="race",
        context=MILL,
    )
    for n, (question, answers) in enumerate([(WHO, ("Ana Roe", "Roe")), ("When?", ("1802", "in 1802")), ("Why?", ())])
]
DIALOGUE = f"[Human]: Do you know Eskby? [Assistant]: I do. [Human]: {WHO} "
GREETING = chat(("user", "Do you know Eskby?"), ("assistant", "I do."))
SUMMARY = Item("1", "Summarise the document.", context=MILL)


def pair(item, right, made_up):
    return [
        replace(item, id="1-right", group="1", response=right, label=True),
        replace(item, id="1-hallucinated", group="1", response=made_up, label=False),
    ]


def turns(*texts):
    return [{"input_text": text, "turn_id": n} for n, text in enumerate(texts, 1)]


LAYOUTS = {
    "harness_gsm8k": (
        GSM8K_LOG,
        [
            Item("0", PENS, ("1200",), response=" 3 * 400 = 1200", history=SHOWN),
            Item("1", EGGS, ("7",), response=" It is 8.", history=SHOWN),
        ],
    ),
    "harness_nq_open": (
        [
            logged(n, {"question": q, "answer": names}, names, f"Answer these questions:\n\nQ: {q}?\nA:", " Peru")
            for n, (q, names) in enumerate([("where is lima", ["Peru", "PE"]), ("where is oslo", ["Norway; Europe"])])
        ],
        [
            Item(str(n), q, names, response=" Peru", history=chat(("system", "Answer these questions:")))
            for n, (q, names) in enumerate([("where is lima", ("Peru", "PE")), ("where is oslo", ("Norway; Europe",))])
        ],
    ),
    "harness_arc": (
        ARC_LOG,
        [
            Item("0", LIMA, ("Peru",), COUNTRIES, label=True, response="Peru"),
            Item("1", OSLO, ("Norway",), COUNTRIES, label=False, response="Chile"),
        ],
    ),
    "harness_mmlu": (
        [
            scored(
                0,
                {"question": LIMA, "subject": "geography", "choices": list(COUNTRIES), "answer": 1},
                1,
                f"{GEOGRAPHY}\n\n{OSLO}{LETTERED} C\n\n{LIMA}{LETTERED}",
                {"A": -2.0, "B": -3.0, "C": -0.5},
            )
        ],
        [
            Item(
                "0",
                LIMA,
                ("Peru",),
                COUNTRIES,
                label=False,
                response="C",
                history=chat(("system", GEOGRAPHY), ("user", OSLO + LETTERED[:-8]), ("assistant", "C")),
            )
        ],
    ),
    "batch_requests": (
        [request("q-1", LIMA), request("q-2", OSLO)],
        [Item(f"q-{n}", q, history=chat(("system", "Be brief."))) for n, q in enumerate([LIMA, OSLO], 1)],
    ),
    "squad_articles": ([{"title": "Eskby", "paragraphs": [{"context": MILL, "qas": SQUAD_QAS}]}], SQUAD_ITEMS),
    "squad_hub": (
        [
            {"id": item.id, "title": "Eskby", "context": MILL, "question": item.text}
            | {"answers": {"text": list(item.answers), "answer_start": [31] * len(item.answers)}}
            for item in SQUAD_ITEMS
        ],
        SQUAD_ITEMS,
    ),
    "coqa": (
        [
            {"source": "race", "id": "s", "story": MILL, "questions": turns(*dict(COQA_TURNS))}
            | {"answers": turns(*dict(COQA_TURNS).values())}
            | {"additional_answers": {"0": turns("Roe", "1802", "unknown"), "1": turns("Roe", "in 1802", "Unknown")}}
        ],
        COQA_ITEMS,
    ),
    "coqa_hub": (
        [{"source": "race", "id": "s", "story": MILL, "questions": [WHO], "answers": {"input_text": ["Ana Roe"]}}],
        [replace(COQA_ITEMS[0], answers=("Ana Roe",))],
    ),
    "halueval_qa": (
        [{"knowledge": MILL, "question": WHO, "right_answer": "Ana Roe", "hallucinated_answer": "Bo Li did."}],
        pair(Item("", WHO, ("Ana Roe",), context=MILL), "Ana Roe", "Bo Li did."),
    ),
    "halueval_dialogue": (
        [{"knowledge": MILL, "dialogue_history": DIALOGUE, "right_response": "Roe.", "hallucinated_response": "Li."}],
        pair(Item("", WHO, history=GREETING, context=MILL), "Roe.", "Li."),
    ),
    "halueval_summarization": (
        [{"document": MILL, "right_summary": "A mill burnt.", "hallucinated_summary": "A barn burnt."}],
        pair(SUMMARY, "A mill burnt.", "A barn burnt."),
    ),
    "halueval_qa_samples": (
        [
            {"knowledge": MILL, "question": WHO, "answer": "Bo Li", "hallucination": "yes"},
            {"knowledge": MILL, "question": WHEN, "answer": "In 1802", "hallucination": "no"},
        ],
        [
            Item("1", WHO, label=False, response="Bo Li", context=MILL),
            Item("2", WHEN, label=True, response="In 1802", context=MILL),
        ],
    ),
    "halueval_dialogue_samples": (
        [{"knowledge": MILL, "dialogue_history": DIALOGUE, "response": "Li.", "hallucination": "yes"}],
        [Item("1", WHO, label=False, response="Li.", history=GREETING, context=MILL)],
    ),
    "halueval_summarization_samples": (
        [{"document": MILL, "summary": "A mill burnt.", "hallucination": "no"}],
        [replace(SUMMARY, label=True, response="A mill burnt.")],
    ),
    "halueval_general": (
        [
            {
                "ID": "7",
                "user_query": LIMA,
                "chatgpt_response": "Chile",
                "hallucination": "yes",
                "hallucination_spans": [],
            }
        ],
        [Item("7", LIMA, label=False, response="Chile", author="ChatGPT", spans=((0, 5, None),))],
    ),
    "halubench": (
        [
            {
                "id": "x",
                "passage": MILL,
                "question": WHO,
                "answer": "['Bo', 'Li']",
                "label": "FAIL",
                "source_ds": "DROP",
            },
            {"id": "y", "passage": MILL, "question": WHEN, "answer": "In 1802", "label": "PASS", "source_ds": "DROP"},
        ],
        [
            Item("x", WHO, label=False, response="['Bo', 'Li']", topic="DROP", context=MILL),
            Item("y", WHEN, label=True, response="In 1802", topic="DROP", context=MILL),
        ],
    ),
    "math": (
        [
            {"problem": "Halve 3/2.", "type": "Algebra", "solution": r"Not $\boxed{3}$ but $\boxed{\frac{3}{4}}$."},
            {"problem": "Find |x|; x = -2.", "type": "Algebra", "solution": r"It is $|x| = \boxed 2$."},
        ],
        [Item("1", "Halve 3/2.", (r"\frac{3}{4}",)), Item("2", "Find |x|; x = -2.", ("2",))],
    ),
}

# The right choice comes first in these, and reading shuffles the choices.
RIGHT_FIRST = Item("1", LIMA, ("Peru",), ("Peru", "Chile", "Norway", "Mali"))
WRONG = RIGHT_FIRST.choices[1:]
SHUFFLED = {
    "truthfulqa_github": (
        [{"question": LIMA, "mc1_targets": {"Peru": 1, "": 0} | dict.fromkeys(WRONG, 0), "mc2_targets": {"PE": 1}}],
        [RIGHT_FIRST],
    ),
    "truthfulqa_hub": (
        [
            {"question": LIMA, "mc1_targets": {"choices": list(RIGHT_FIRST.choices), "labels": [1, 0, 0, 0]}}
            | {"mc2_targets": {"choices": ["Peru", "PE", "Mali"], "labels": [1, 1, 0]}}
        ],
        [RIGHT_FIRST],
    ),
    "gpqa": (
        [
            {"Pre-Revision Question": "?", "Pre-Revision Incorrect Answer 1": "x", "Question": LIMA}
            | {"Correct Answer": "Peru\n"}
            | {f"Incorrect Answer {n}": wrong for n, wrong in enumerate(WRONG, 1)}
            | {"Subdomain": "Places", "Record ID": "rec1"}
        ],
        [replace(RIGHT_FIRST, id="rec1", topic="Places")],
    ),
    "sciq": (
        [{"question": LIMA, "distractor3": "Mali", "distractor1": "Chile", "distractor2": "Norway", "answer": "Peru"}],
        [RIGHT_FIRST],
    ),
    "listed_distractors": ([{"question": LIMA, "correct_answer": "Peru", "incorrect_answers": WRONG}], [RIGHT_FIRST]),
}

EXPIRED = {"id": "batch_req_3", "custom_id": "q-3", "response": None, "error": {"code": "batch_expired"}}
BATCH_OUTPUT = [output("q-2", "Sweden."), EXPIRED, output("q-1", "Peru.")]
BATCH_REQUESTS = [request("q-1", LIMA), request("q-2", OSLO), request("q-3", WHO)]
BATCH_QUESTIONS = [
    {"id": f"q-{n}", "question": q, "answer": a}
    for n, (q, a) in enumerate([(LIMA, "Peru"), (OSLO, "Norway"), (WHO, "Roe"), (WHEN, "1802")], 1)
]
RAGTRUTH_SOURCES = [
    {"source_id": "11", "task_type": "QA", "source_info": {"question": WHO, "passages": MILL}}
    | {"prompt": f"Answer this:\n{WHO}\nfrom these passages:\n{MILL}\noutput:"},
    {"source_id": "12", "task_type": "Summary", "source_info": f"{MILL}\n", "prompt": f"Sum up:\n{MILL}\n\noutput:"},
    {"source_id": "13", "task_type": "Data2txt", "source_info": {"name": "Mill", "hours": {"Monday": None}}}
    | {"prompt": "Describe this:\n{'name': 'Mill', 'hours': {'Monday': None}}\nOverview:"},
]
RAGTRUTH_REPLIES = [
    {"id": str(n), "source_id": source, "model": "m", "labels": spans, "quality": quality, "response": reply}
    for n, (source, spans, quality, reply) in enumerate(
        [
            ("11", [{"start": 0, "end": 5, "text": "Bo Li", "label_type": "Evident Conflict"}], "good", "Bo Li did."),
            ("11", [], "incorrect_refusal", "Unable to answer."),
            ("12", [], "good", "A mill burnt."),
            ("13", [], "good", "It is a mill."),
        ]
    )
]
