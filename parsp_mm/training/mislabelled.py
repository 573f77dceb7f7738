"""Find the rows whose label the task's other rows contradict."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from parsp_mm import ranks
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import LONGEST_LABEL, Encoded, common_start
from parsp_mm.model.prompt_passes import describing_layer
from parsp_mm.model.tracing import states_entering

# Between two labels, a hard row loses as clearly as a wrong one.
FEWEST_LABELS = 3
FEWEST_ROWS_A_LABEL, MOST_ROWS = 8, 10_000
RIDGE, ROUNDS, FOLDS = 1.0, 2, 8
# Leads in a vote that is 1 for a row's label and 0 for the others.
DOUBTED, CLOSE, CLEAR = 0.1, 0.2, 0.3
LEAST_SHARE, MOST_SHARE = 0.05, 1 / 3


def mislabelled(backbone: Backbone, rows: Sequence[Encoded]) -> set[Encoded]:
    """Judged by the prompts' states two thirds of the way up."""
    # A copy would vouch for its twin.
    short = [row for row in dict.fromkeys(rows) if len(row.tokens) - len(row.prompt) <= LONGEST_LABEL]
    short = [row for row in short if len(row.prompt) > 1 and not row.media]
    counts = Counter(row.targets for row in short)
    labels = {label: at for at, label in enumerate(one for one in counts if counts[one] >= FEWEST_ROWS_A_LABEL)}
    judged = [row for row in short if row.targets in labels]
    if not backbone.layouts or len(labels) < FEWEST_LABELS or len(judged) > MOST_ROWS:
        return set()

    def find() -> list[bool]:
        start, means = common_start(row.prompt[:-2] for row in judged), {}
        for row, states in _states(backbone, judged):
            means[row] = normalize(states[start : len(row.prompt) - 1].float(), dim=1).mean(0)
        points = torch.stack([means[row] for row in judged])
        return contradicted(points, torch.tensor([labels[row.targets] for row in judged])).tolist()

    return {row for row, is_wrong in zip(judged, ranks.once(find), strict=True) if is_wrong}


def _states(backbone: Backbone, rows: Sequence[Encoded]) -> Iterator[tuple[Encoded, Tensor]]:
    if (kept := backbone.kept_prompts) and kept.holds(rows):
        yield from kept.states(rows).items()
        return
    with backbone.keeping(None), backbone.mixing_types():
        for group in backbone.passes(rows):
            yield from states_entering(backbone, describing_layer(backbone), [rows[at] for at in group]).items()


def contradicted(points: Tensor, labels: Tensor) -> Tensor:
    """A mask of the rows. It is empty unless the labels are easy to tell apart and many are wrong all the same."""
    points = normalize((points - points.mean(0)) / points.std(0).clamp(min=1e-9), dim=1)
    # The same distances in no more dimensions than there are rows, and one for the intercept.
    points = pad(torch.linalg.qr(points.T, mode="r").R.T, (0, 1), value=1.0)
    folds, votes = labels.argsort(stable=True).argsort() % FOLDS, torch.zeros(one_hot(labels).shape)
    # A row has no say in which of its judges are trusted, or arbitrary labels would seem to have a pattern.
    for fold in range(FOLDS):
        trusted = others = folds != fold
        for _ in range(ROUNDS):
            trusted = others & (_behind(votes_of_others(points, labels, trusted), labels) <= DOUBTED)
        votes[~others] = votes_of_others(points, labels, trusted)[~others]
    behind, (first, second) = _behind(votes, labels), votes.topk(2).values.T
    doubted = behind > DOUBTED
    # Where a task is merely hard, close votes are commoner than clear defeats.
    is_noisy = (behind > CLEAR).sum() >= max(int((first - second < CLOSE).sum()), LEAST_SHARE * len(labels))
    # A label that loses most of its rows is one that these states do not show.
    is_shown = (2 * labels.bincount(doubted.float()) <= labels.bincount()).all()
    return doubted & is_noisy & is_shown & (doubted.float().mean() <= MOST_SHARE)


def _behind(votes: Tensor, labels: Tensor) -> Tensor:
    return votes.amax(1) - votes.gather(1, labels[:, None])[:, 0]


def votes_of_others(points: Tensor, labels: Tensor, trusted: Tensor) -> Tensor:
    """[rows, labels]: a ridge regression on the trusted rows, less the row itself, in which all labels weigh alike."""
    counts = labels.bincount(trusted.float())
    weights = trusted * counts.mean() / counts[labels].clamp(min=1)
    wanted = one_hot(labels) - 1 / len(counts)
    spread = points.T @ (weights[:, None] * points) + RIDGE * torch.eye(points.shape[1])
    whitened = torch.linalg.solve(spread, points.T).T
    own_share = (weights * (whitened * points).sum(1))[:, None]
    fitted = whitened @ (points.T @ (weights[:, None] * wanted))
    votes: Tensor = (fitted - own_share * wanted) / (1 - own_share)
    return votes
