"""Facts that are taught as requests and answers, and how far they spread."""

from statistics import fmean

from parsp_mm import Example, Learner, Task
from parsp_mm.training.session import Session

from .harness import MODEL, Results, data
from .panel.streams import COUNTERFACT

FACTS_A_TASK = 20
# The first two thousand edits belong to the panel.
FIRST_TASK = 2000 // FACTS_A_TASK + 1
CAPITALS = (
    "France:Paris Italy:Rome Japan:Tokyo Egypt:Cairo Spain:Madrid Germany:Berlin Russia:Moscow China:Beijing "
    "Greece:Athens Portugal:Lisbon Peru:Lima Norway:Oslo Ireland:Dublin Austria:Vienna Poland:Warsaw Cuba:Havana"
)


def spread_of_facts(tasks: int = 10, model: str = MODEL) -> Results:
    learner, path = Learner.from_pretrained(model), data(COUNTERFACT)

    def task(name: str, train: str | None, test: str | None, **options: int) -> Task:
        train, test = (part and f"{path}#{part}" for part in (train, test))
        return Task(name, train, test, "fact", format="counterfact", options={"edits": FACTS_A_TASK, **options})

    asked = {part: task(part, None, part, task=FIRST_TASK, tasks=tasks) for part in ("prompts", "rewordings")}
    others = task("neighbours", None, "neighbours", task=FIRST_TASK, tasks=tasks)
    pairs = (pair.split(":") for pair in CAPITALS.split())
    capitals = Task("capitals", None, [Example(f"What is the capital of {a}?", b) for a, b in pairs], "fact")
    before, known = learner._course.score_aside(others), learner.evaluate(capitals)
    for number in range(FIRST_TASK, FIRST_TASK + tasks):
        with Session(learner._course, task(str(number), "train", None, task=number), "minimal") as session:
            session.train()
    after = learner._course.score_aside(others)
    kept = [new["score"] for old, new in zip(before, after, strict=True) if old["score"]]
    yield {
        "facts": tasks * FACTS_A_TASK,
        "taken": learner.evaluate(asked["prompts"]),
        "reworded": learner.evaluate(asked["rewordings"]),
        "given for another subject": [
            100 * fmean(row["details"]["gives_rejected"] for row in rows) for rows in (before, after)
        ],
        "known neighbours": len(kept),
        "of which kept": fmean(kept) if kept else None,
        "capitals": [known, learner.evaluate(capitals)],
        "drift": learner.results["drift"][-1],
    }
