"""A whole task against peft's LoRA under `transformers.Trainer`."""

from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from parsp_mm import Example, Learner, Task
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.model.own_text import packaged_prompts
from parsp_mm.scratch import Scratch

from .harness import MODEL, Figures, Results, alone, dbpedia, encoded, timed

ROWS, EPOCHS, BATCH_SIZE, RATE = 500, 3, 8, 1e-3
OURS: dict[str, Figures] = {"parsp": {"name": "parsp"}, "our lora": {"name": "lora"}}
SHALLOW: dict[str, Figures] = {"parsp, depth_cost 1": {"name": "parsp", "depth_cost": 1.0}}


def with_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peer(OURS | SHALLOW, rows, True)


def without_shared_prefix(rows: int = ROWS) -> Results:
    return _against_peer(OURS, rows, False)


def _against_peer(contenders: dict[str, Figures], rows: int, shared_prefix: bool) -> Results:
    yield (peer := {"contender": "peft + Trainer", "rows": rows, **alone(_peer, rows, shared_prefix)})
    for name, method in contenders.items():
        found = alone(_ours, method, rows, shared_prefix)
        yield {"contender": name, **found, "times faster": peer["seconds"] / found["seconds"]}


def _learner(method: Figures, shared_prefix: bool) -> Learner:
    learner = Learner.from_pretrained(MODEL, method=method | {"lr": RATE}, training={"epochs": EPOCHS})
    if not shared_prefix:
        # The chat template's system turn would be one.
        learner.processor.chat_template = None
        vars(learner._course.backbone).pop("prompter", None)
    return learner


def _ours(method: Figures, rows: int, shared_prefix: bool) -> Figures:
    learner, task = _learner(method, shared_prefix), dbpedia(rows, shared_prefix=shared_prefix)
    # Once for a stream, so not a task's cost; but the task must pay for its projection.
    general: list[Example] = packaged_prompts("general")
    learner.protect(Task("general", general))
    seconds, _ = timed(lambda: learner.learn(replace(task, test=None)))
    lowest = min((int(key.partition(".")[0]) for key in learner._course.record.tasks[0].region or ()), default=0)
    return {"seconds": seconds, "accuracy": learner.evaluate(task), "lowest layer": lowest}


def _peer(rows: int, shared_prefix: bool) -> Figures:
    """The same tokens, batch size and schedule; a fused optimiser, batches of like length, no key-value cache."""
    import peft
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    learner, task = _learner({"name": "lora"}, shared_prefix), dbpedia(rows, shared_prefix=shared_prefix)
    backbone = learner._course.backbone

    def train(folder: str) -> None:
        model: Any = peft.get_peft_model(
            learner.model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        )
        arguments = TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=RATE,
            warmup_steps=0.1,
            optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length",
            bf16=backbone.dtype_name == "bfloat16",
            use_cache=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=backbone.device.type == "cuda",
        )
        rows: Any = learner.encode(task)
        Trainer(model, arguments, DataCollatorForSeq2Seq(learner.processor), rows).train()
        model.merge_and_unload().eval()

    with TemporaryDirectory() as folder:
        seconds, _ = timed(lambda: train(folder))
    scored = score_rows(backbone, task, encoded(backbone, task, "test"), Scratch())
    return {"seconds": seconds, "accuracy": mean_score(scored)}
