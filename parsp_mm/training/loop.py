"""Train one task's update: linear warm-up and decay, and early stopping on validation rows."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Literal

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from parsp_mm import ranks
from parsp_mm.console import notice, progress
from parsp_mm.errors import ParspError, require, require_installed, require_positive
from parsp_mm.hashing import derive_seed
from parsp_mm.methods.method import Method, Schedule
from parsp_mm.model.backbone import Backbone
from parsp_mm.model.batches import Batch, Encoded, across_answers
from parsp_mm.model.checkpointing import set_checkpointing
from parsp_mm.model.frozen_layers import above_frozen_layers
from parsp_mm.model.losses import Loss, answered, summed_loss
from parsp_mm.model.sharded import unaided
from parsp_mm.protection.objectives import Objective, handicaps_of
from parsp_mm.protection.updates import Backward, Update, seeded
from parsp_mm.scratch import Scratch
from parsp_mm.training.snapshots import History, assign, resume_snapshot, save_snapshot

# Reading a loss makes the host wait for the device.
STEPS_PER_READ = 8
EPOCHS = 3
BATCH_SIZE, LARGEST_BATCH = 8, 32
# How often a made-up row is trained in the course of a task.
REHEARSALS = 4
# How often a row with variants is trained as itself. They take its place in the epochs beyond.
REAL_EPOCHS = 7
# The share of its rows that a task must answer to be spared another round. A few may well be mislabelled.
LEARNED, ROWS_CHECKED = 0.95, 128


@dataclass(frozen=True, kw_only=True)
class Training:
    epochs: int | None = None
    """By default three, or under the damped projection as many as make 24 steps, and again up to 90 steps while labels
    are unlearned. A task that writes boxes as maps gets as many as make 192 steps, up to 15.
    """
    batch_size: int | None = None
    """Rows in a pass. By default 8. Under the damped projection, a step has as many as give 72 targets, up to 32,
    and up to 8 where a skill would otherwise take over 90 steps.
    """
    gradient_accumulation: int = 1
    """Passes in a step."""
    gradient_checkpointing: bool = False
    """Saves memory by computing activations twice."""
    warmup: float = 0.1
    """The share of steps over which the rate rises. It then falls linearly."""
    weight_decay: float = 0.0
    """The damped projection refuses it, having its own penalty."""
    max_grad_norm: float = 1.0
    """The damped projection refuses it, since its steps have one length."""
    dropout: bool = True
    """False: the model's dropout layers stay off, which a short schedule learns faster without."""
    patience: int = 1
    """Epochs without a lower validation loss before training stops. The best epoch is kept."""
    rows_per_medium: int = 1
    """Rows with the same image or sound go into batches in runs of this many, and share its computation."""
    sentences: bool = True
    """Whether each sentence of a document is also trained on its own, so that its facts are recalled elsewhere."""
    skip_mislabelled: bool = False
    """Whether rows whose label the task's other rows contradict are left out, as well as named."""
    looking_weight: float = 1.0
    """Of the loss that teaches some heads where in the picture to look, for an answer that names a box."""
    encoders: list[str] = field(default_factory=list)
    """Paths of towers and projectors, or of parts of them, that learn too; or `all`."""
    undo_depth: int = 1
    """For how many of the last steps the memory is kept as it was before them."""
    drift_budget: float | None = None
    """A task's update is scaled down until the run's drift is within it."""
    log_with: Literal["tensorboard", "wandb"] | None = None
    """`tensorboard`, which writes to `logs/` in the run folder, or `wandb`. Install it yourself."""

    def __post_init__(self) -> None:
        require_positive(
            self, "epochs", "batch_size", "gradient_accumulation", "max_grad_norm", "patience", "rows_per_medium"
        )
        require_positive(self, "drift_budget")
        require(isinstance(self.encoders, list), f"encoders must be a list, not {self.encoders!r}")
        require(0 <= self.warmup <= 1, f"warmup must be a share of the steps, from 0 to 1, not {self.warmup}")
        for name in ("undo_depth", "weight_decay", "looking_weight"):
            require(getattr(self, name) >= 0, f"{name} must not be negative, not {getattr(self, name)}")


def require_tracker(name: str | None) -> None:
    """Accelerate would pass over a tracker that is not installed in silence."""
    if name is not None:
        require_installed(name, "log_with")


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Linear up and down, with no step wasted at a rate of zero."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


def _in_runs(rows: list[Encoded], length: int, seed: int) -> list[Encoded]:
    if length == 1 or not any(row.media for row in rows):
        return rows
    groups: dict[object, list[Encoded]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.media_key or index, []).append(row)
    runs = [group[start : start + length] for group in groups.values() for start in range(0, len(group), length)]
    return [row for run in random.Random(seed).sample(runs, len(runs)) for row in run]


class _Objective(nn.Module):
    """A module for accelerate to prepare."""

    def __init__(self, backbone: Backbone, objective: Loss) -> None:
        super().__init__()
        self.model = backbone.model
        self._backbone, self._objective = backbone, objective

    def forward(self, batch: Batch) -> Tensor:
        with self._backbone.mixing_types():
            return self._objective(self._backbone, batch)


@dataclass(kw_only=True)
class TaskTrainer:
    name: str
    backbone: Backbone
    method: Method
    update: Update
    settings: Training
    lr: float
    seed: int
    scratch: Scratch
    logs: Path
    reservoir: Sequence[Encoded] = ()
    objective: Objective
    sentences: Mapping[Encoded, Sequence[Encoded]] = field(default_factory=dict)
    """They join their document's step."""

    def train(self, parameters: list[nn.Parameter], rows: Sequence[Encoded], validation: Sequence[Encoded]) -> History:
        """Leaves in `parameters` those of the best epoch, or without validation rows the last ones."""
        settings = self.settings
        per_step = self._rows_per_step(rows)
        steps_per_epoch = math.ceil(len(rows) / per_step)
        epochs = settings.epochs or self._default_epochs(rows, steps_per_epoch)
        steps = self._plan(rows, epochs, per_step)
        rounds = 1 if settings.epochs else max(1, self._schedule.most_steps // len(steps))
        self.update.kept_prompts = above_frozen_layers(self.backbone, self.update.kept_prompts, list(chain(*steps)))
        kind = torch.optim.SGD if self.method.optimiser == "sgd" else torch.optim.AdamW
        optimiser = self.update.optimiser(parameters, self.lr) or kind(
            parameters, lr=self.lr, weight_decay=settings.weight_decay, fused=True
        )
        history, best = resume_snapshot(self.scratch, optimiser)
        if settings.gradient_checkpointing:
            set_checkpointing(self.backbone.model, on=True)
            # Needless without re-entrant checkpointing, and it would drag the backward pass down to the embeddings.
            self.backbone.model.disable_input_require_grads()
        with self._accelerator() as accelerator:
            objective, prepared = _Objective(self.backbone, self._loss), accelerator.prepare(optimiser)
            objective = objective if ranks.is_sharded() else accelerator.prepare(objective)
            backward, unread = partial(self._backward, accelerator, objective), []
            for step in self._steps_to_take(len(history.losses), len(steps), rounds, rows):
                if history.epochs_since_best >= settings.patience:
                    notice(f"  stopping early after epoch {len(history.validation_losses)}")
                    break
                at = step % len(steps)
                rate = optimiser.param_groups[0]["lr"] = self.lr * rate_factor(at, len(steps), settings.warmup)
                with seeded(derive_seed(self.seed, "step", step), self.backbone.device):
                    loss = self._gradient(backward, parameters, self._varied(steps[at], epochs, step), step)
                norm = accelerator.clip_grad_norm_(parameters, settings.max_grad_norm)
                prepared.step()
                prepared.zero_grad()
                # A gradient that is not finite shows in the loss that is recorded.
                unread.append((loss + 0 * norm.to(loss.device), rate))
                ends_epoch, is_due = (step + 1) % steps_per_epoch == 0, self.scratch.is_due()
                if ends_epoch or is_due or len(unread) == STEPS_PER_READ:
                    self._read(accelerator, unread, history)
                if validation and ends_epoch:
                    history.validation_losses.append(self._validate(validation))
                    accelerator.log({f"{self.name}/validation_loss": history.validation_losses[-1]}, step=step)
                    if history.epochs_since_best == 0:
                        best = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
                if is_due:
                    save_snapshot(self.scratch, optimiser, history, best)
        if best:
            assign(parameters, best)
        return history

    @cached_property
    def _schedule(self) -> Schedule:
        return self.method.schedule(self.objective)

    def _steps_to_take(self, done: int, in_round: int, rounds: int, rows: Sequence[Encoded]) -> Iterator[int]:
        """A short schedule is run again while it leaves labels unlearned, since some models learn more slowly."""
        for start in range(done - done % in_round, rounds * in_round, in_round):
            if start >= max(1, done) and self._has_learned(rows):
                return
            yield from progress(range(max(start, done), start + in_round), f"training {self.name}")

    def _has_learned(self, rows: Sequence[Encoded]) -> bool:
        labelled = across_answers([row for row in rows if row.has_label], ROWS_CHECKED, self.seed)
        with self.backbone.keeping(self.update.kept_prompts), self.backbone.mixing_types():
            return (
                not labelled or float(ranks.once(partial(answered, self.backbone, labelled)).float().mean()) >= LEARNED
            )

    def _loss(self, _: Backbone, batch: Batch) -> Tensor:
        return self.objective.loss(batch, handicaps_of(batch, self._schedule.margin))

    def _rows_per_step(self, rows: Sequence[Encoded]) -> int:
        size, targets = self.settings.batch_size, self._schedule.targets_per_step
        if targets and not size:
            size = min(LARGEST_BATCH, math.ceil(targets / fmean(len(row.targets) for row in rows)))
            if not self.objective.memorises:
                # Many steps of one long answer each would learn them by heart, and leave a GPU idle.
                size = max(size, min(BATCH_SIZE, math.ceil(EPOCHS * len(rows) / self._schedule.most_steps)))
        return (size or BATCH_SIZE) * self.settings.gradient_accumulation

    def _default_epochs(self, rows: Sequence[Encoded], steps_per_epoch: int) -> int:
        least = math.ceil(self._schedule.least_steps / steps_per_epoch)
        return max(EPOCHS, least, self.objective.least_epochs(rows, steps_per_epoch))

    def _read(self, accelerator: Accelerator, unread: list[tuple[Tensor, float]], history: History) -> None:
        for (_, rate), loss in zip(unread, torch.stack([loss for loss, _ in unread]).tolist(), strict=True):
            self._require_finite(loss, f"at step {len(history.losses) + 1}")
            accelerator.log({f"{self.name}/loss": loss, f"{self.name}/lr": rate}, step=len(history.losses))
            history.losses.append(loss)
        unread.clear()

    def _plan(self, rows: Sequence[Encoded], epochs: int, size: int) -> list[list[Encoded]]:
        steps = []
        for epoch in range(epochs):
            order = random.Random(derive_seed(self.seed, "epoch", epoch)).sample(rows, len(rows))
            order = _in_runs(order, self.settings.rows_per_medium, derive_seed(self.seed, "runs", epoch))
            steps += [order[start : start + size] for start in range(0, len(order), size)]
        generator, made_up = random.Random(derive_seed(self.seed, "made up")), self.update.made_up
        rehearsed = [row for _ in range(REHEARSALS) for row in generator.sample(made_up, len(made_up))]
        return [
            step + [one for row in step for one in self.sentences.get(row, ())] + rehearsed[at :: len(steps)]
            for at, step in enumerate(steps)
        ]

    def _varied(self, rows: list[Encoded], epochs: int, step: int) -> list[Encoded]:
        variants, seed = self.update.variants, derive_seed(self.seed, "variants", step)
        return variants.among(self.backbone, rows, 1 - REAL_EPOCHS / epochs, seed) if variants else rows

    def _gradient(self, backward: Backward, parameters: list[nn.Parameter], rows: list[Encoded], step: int) -> Tensor:
        if not self.reservoir:
            return backward(rows)
        generator = random.Random(derive_seed(self.seed, "rehearsal", step))
        old = generator.sample(self.reservoir, min(len(rows), len(self.reservoir)))
        loss = self.update.rehearse(backward, rows, old)
        return self.method.rehearse(backward, rows, old, parameters) if loss is None else loss

    @ranks.in_step()
    def _backward(self, accelerator: Accelerator, objective: nn.Module, rows: list[Encoded]) -> Tensor:
        # Divided by the targets of the whole step, so that splitting it into batches changes no row's weight.
        # Held rows teach nothing. If they counted, each would make the penalty weigh more against the task.
        targets = sum(len(row.targets) for row in rows if not row.held)
        kept = self.update.kept_prompts
        # Answers alone take so little memory that a step can be one pass.
        size = self.settings.batch_size or (len(rows) if kept and kept.holds(rows) else BATCH_SIZE)
        share = ranks.share(rows)
        starts = range(0, math.ceil(len(rows) / ranks.count()), size)
        self.backbone.set_training(True)
        for module in () if self.settings.dropout else self.backbone.decoder_module.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        losses = []
        for start in starts:
            # Gradients are averaged over ranks, which wait for a pass from one without rows too.
            own, weight = (share[start : start + size], ranks.count()) if start < len(share) else (rows[:1], 0)
            with (
                self.backbone.keeping(kept),
                self.backbone.batch(own) as batch,
                nullcontext() if start == starts[-1] else accelerator.no_sync(objective),
            ):
                loss = objective(batch) * weight / targets
                penalty = self.update.penalty() if start == 0 else 0.0
                loss = loss + (penalty.to(loss.device) if isinstance(penalty, Tensor) else penalty)
                accelerator.backward(loss)
            losses.append(loss.detach())
        self.backbone.set_training(False)
        for parameter in self.backbone.model.parameters() if ranks.is_sharded() else ():
            if parameter.grad is not None:
                parameter.grad = ranks.total(parameter.grad) / ranks.count()
        return ranks.total(torch.stack(losses).sum()) / ranks.count()

    def _validate(self, rows: Sequence[Encoded]) -> float:
        def plain(_: Backbone, batch: Batch) -> Tensor:
            return self.objective.loss(batch, torch.zeros(batch.targets.shape))

        with self.backbone.mixing_types():
            total = sum(ranks.gather(summed_loss(self.backbone, ranks.share(rows), plain)))
        self._require_finite(total, "on the validation rows")
        return total / sum(len(row.targets) for row in rows)

    def _require_finite(self, loss: float, when: str) -> None:
        if not math.isfinite(loss):
            raise ParspError(
                f"task '{self.name}': the loss became NaN or infinite {when}. Every finished task is intact. "
                f"Try a learning rate below {self.lr:g}."
            )

    @contextmanager
    def _accelerator(self) -> Iterator[Accelerator]:
        require_tracker(self.settings.log_with)
        is_on_cpus = ranks.processes() > 1 and ranks.state().device.type == "cpu"
        with unaided():
            accelerator = Accelerator(
                cpu=is_on_cpus,
                device_placement=False,
                log_with=self.settings.log_with,
                project_dir=self.logs,
                kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
            )
        if self.settings.log_with:
            accelerator.init_trackers("parsp")
        try:
            yield accelerator
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
