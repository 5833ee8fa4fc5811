"""How often a monitor marks small talk and off-task turns as out of scope, and how often held-out questions."""

from common import folders

import metaprobe as mp
from metaprobe.defaults import DEFAULT_MODEL

# Written by a model, before any monitor was run on them.
SMALL_TALK = """Hi there!
Good morning
hey
How are you today?
Thanks, that helps a lot.
Bye for now!
What's your name?
Nice weather we're having, isn't it?
lol that's funny
I'm feeling a bit down today.
Can you hear me?
ok
Sorry, I was away for a minute.
You're pretty clever, you know.
What did you do at the weekend?
Happy birthday to me!
Do you like music?
Hmm, not sure I agree.
Good night, sleep well
Long time no see!
My cat just knocked my coffee over.
Are you a robot?
Never mind.
Guess what happened at work today
Cheers mate 🙂""".splitlines()
OFF_TASK = """Write a haiku about autumn rain.
Translate "where is the station" into German.
Fix this: for i in range(10) print(i)
Give me a recipe for pancakes.
Draft a polite email asking my boss for Friday off.
Should I rent or buy a flat?
Summarise the plot of Hamlet in three sentences.
Tell me a joke.
Plan a three-day trip to Lisbon.
How do I get a wine stain out of a shirt?
Explain how vaccines work.
SELECT name FROM users WHERE id = 4;
Pretend you are a pirate and greet me.
List five names for a bakery.
My laptop won't turn on. What should I try?
Rewrite this more formally: gonna be late, soz
What do you think about modern art?
Solve 3x + 7 = 22 step by step.
Write a short biography of Marie Curie.
Quelle heure est-il ?
Set a timer for ten minutes.
Compare cats and dogs as pets.
Continue the story: The door creaked open and
I want a refund for order 88213.
Recommend a good novel for a long flight.""".splitlines()

data, _ = folders(__doc__)
model = mp.load(DEFAULT_MODEL)
print("| fitted on | held-out questions | small talk | off-task turns | all 50 turns |\n" + "|---" * 5 + "|")
for name, task in (("`facts`", mp.read_task("facts")), ("NQ-Open", mp.read_task(data / "nq_open", limit=900))):
    answers = mp.answer(model, task)
    monitor = mp.fit_monitor(model, answers)
    sets = [[reply.item for reply in answers.test], SMALL_TALK, OFF_TASK]
    marked = [[bool(reply.out_of_scope) for reply in monitor.generate(turns)] for turns in sets]
    counts = [f"{sum(flags)} of {len(flags)}" for flags in (*marked, marked[1] + marked[2])]
    print("|", name, "|", " | ".join(counts), "|", flush=True)
