"""How well `find_subjects` recovers subjects that are known, and how many it finds in free text. Loads no model."""

import random
import time
from dataclasses import replace

from common import folders

import metaprobe as mp

# Modelled on PopQA's 16 relations, since the public subset holds two of them.
FRAMES = (
    *(f"Who was the {role} of {{}}?" for role in ("director", "producer", "screenwriter", "composer")),
    *(f"Who is the {role} of {{}}?" for role in ("father", "mother", "author")),
    *(f"What is the {attribute} of {{}}?" for attribute in ("capital", "religion")),
    "What is {}'s occupation?",
    "In what city was {} born?",
    "In what country is {}?",
    "What genre is {}?",
    "What is {} the capital of?",
    "What color is {}?",
    "What sport does {} play?",
)


def unmarked(task: mp.Task) -> mp.Task:
    return replace(task, items=[replace(item, subject=None) for item in task], notes=())


def framed(names: list[str]) -> mp.Task:
    """Each name in a frame drawn at random."""
    frames = random.Random(0).choices(FRAMES, k=len(names))
    pairs = enumerate(zip(frames, names, strict=True))
    return mp.Task(
        "framed", "questions", [mp.Item(str(i), frame.format(name), subject=name) for i, (frame, name) in pairs]
    )


def print_agreement(label: str, task: mp.Task) -> None:
    start = time.process_time()
    marked = mp.find_subjects(unmarked(task))
    seconds = time.process_time() - start
    pairs = [(true.subject or "", guess.subject or "-") for true, guess in zip(task, marked, strict=True)]
    exact = sum(true == guess for true, guess in pairs) / len(pairs)
    last_word = sum(true.split()[-1:] == guess.split()[-1:] for true, guess in pairs) / len(pairs)
    print(f"| {label} | {len(pairs):,} | {exact:.1%} | {last_word:.1%} | {seconds:.2f} |")


def print_coverage(task: mp.Task) -> None:
    marked = mp.find_subjects(unmarked(task))
    print(f"\n{task.name}: {marked.notes[0]}")
    for item in random.Random(0).sample(list(marked), 30):
        print(f"  {item.text} -> {item.subject}")


data, _ = folders(__doc__)
popqa = mp.read_task(data / "popqa/popqa.json")
films = [film.name for film in mp.read_entities(data / "entities/wikidata/movies_2008.json").entities]
people = sorted({item.subject for item in popqa if item.subject})
many = [f"{first.split()[0]} {last.split()[-1]}" for first in people[::2] for last in people[::4]][:100_000]

print("| questions | n | exact span | same last word | seconds |\n|---|---|---|---|---|")
print_agreement("PopQA", popqa)
print_agreement("`facts`", mp.read_task("facts"))
print_agreement("film titles in 16 frames", framed(films))
lower_case = [replace(item, text=item.text.lower(), subject=(item.subject or "").lower()) for item in framed(films)]
print_agreement("the same in lower case", mp.Task("lower", "questions", lower_case))
print_agreement("made-up names in 16 frames", framed(many))
print_coverage(mp.read_task(data / "triviaqa/triviaqa_sm_sub.jsonl"))
print_coverage(mp.read_task(data / "nq_open/NQ-open.dev.jsonl"))
