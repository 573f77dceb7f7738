"""`python -m benchmarks.shuffled RUN` shows how much of a run's grounding comes from the picture."""

import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from parsp_mm import Example, Learner, Task
from parsp_mm.data.media.images import image_size

from .harness import Results, show


def with_other_pictures(rows: Sequence[Example]) -> list[Example]:
    """No row keeps its own. A box keeps its place as a share of the picture's sides."""
    pictures = list(dict.fromkeys(row.image for row in rows))
    random.Random(0).shuffle(pictures)
    others = dict(zip(pictures, pictures[1:] + pictures[:1], strict=True))
    return [_moved(row, str(others[row.image])) for row in rows]


def _moved(row: Example, picture: str) -> Example:
    assert row.image and row.box
    across, down = (new / old for new, old in zip(image_size(picture), image_size(row.image), strict=True))
    left, top, right, bottom = row.box
    return replace(row, image=picture, box=(left * across, top * down, right * across, bottom * down))


def on_shuffled_pictures(learner: Learner) -> Results:
    course = learner._course
    for entry in course.record.tasks:
        if (task := Task(**entry.settings)).metric == "grounding":
            scored = course.score_aside(
                Task(task.name, test=with_other_pictures(task.rows("test")), metric="grounding")
            )
            yield {"task": task.name, "mean IoU": 100 * fmean(row["details"]["iou"] for row in scored)}


if __name__ == "__main__":
    for figures in on_shuffled_pictures(Learner.load(sys.argv[1])):
        show("shuffled", figures)
