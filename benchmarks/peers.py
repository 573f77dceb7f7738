"""LoRA as users train it today: peft, under transformers' `Trainer` or TRL's `SFTTrainer`."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image

from parsp_mm import Example, Learner, Task
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.scratch import Scratch

from .harness import Figures, encoded

EPOCHS, BATCH_SIZE, RATE = 3, 8, 1e-3


def with_lora(learner: Learner) -> Any:
    """On the decoder's linear layers, so that no gradient goes through a tower."""
    import peft

    own = {matrix.module for matrix in learner._course.backbone.matrices}
    names = [name for name, module in learner.model.named_modules() if module in own]
    return peft.get_peft_model(learner.model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=names))


def train_with_peft(learner: Learner, task: Task, trainer: str = "Trainer", **options: Any) -> None:
    model = with_lora(learner)
    train_adapter(model, learner, task, trainer, **options)
    model.merge_and_unload()


def train_adapter(
    model: Any, learner: Learner, task: Task, trainer: str = "Trainer", batch_size: int = BATCH_SIZE, rate: float = RATE
) -> None:
    """Our tokens, batch size and schedule; a fused optimiser, batches of like length, and no key-value cache."""
    import transformers

    backbone = learner._course.backbone
    settings: Figures = {
        "num_train_epochs": task.epochs or EPOCHS,
        "per_device_train_batch_size": batch_size,
        "learning_rate": rate,
        "warmup_steps": 0.1,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "group_by_length",
        "bf16": backbone.dtype_name == "bfloat16",
        "use_cpu": backbone.device.type == "cpu",
        "use_cache": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": backbone.device.type == "cuda",
    }
    has_pictures = any(row.image for row in task.rows("train"))
    rows: Any = task.rows("train") if has_pictures else learner.encode(task)
    with TemporaryDirectory() as folder:
        if has_pictures:
            settings |= {"train_sampling_strategy": "random", "remove_unused_columns": False}
            collate = partial(_with_pictures, learner)
            transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), collate, rows).train()
        elif trainer == "SFTTrainer":
            import datasets
            from trl.trainer import sft_config, sft_trainer

            # Its default loss applies the head to the trained tokens alone.
            arguments = sft_config.SFTConfig(folder, **settings)
            table = datasets.Dataset.from_list(rows)
            sft_trainer.SFTTrainer(model, arguments, train_dataset=table, processing_class=learner.processor).train()
        else:
            collator = transformers.DataCollatorForSeq2Seq(learner.processor)
            transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), collator, rows).train()
    model.eval()


def _with_pictures(learner: Learner, rows: list[Example]) -> Any:
    """The processor's own batch, with our targets as its labels."""
    backbone = learner._course.backbone
    targets = [backbone.encode(row).targets for row in rows]
    texts = [
        backbone.render(row) + backbone.prompter.tokenizer.decode(own) for row, own in zip(rows, targets, strict=True)
    ]
    pictures = [[Image.open(str(row.image)).convert("RGB")] for row in rows]
    batch = learner.processor(text=texts, images=pictures, padding=True, padding_side="right", return_tensors="pt")
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for at, (own, length) in enumerate(zip(targets, batch["attention_mask"].sum(dim=1), strict=True)):
        batch["labels"][at, length - len(own) : length] = batch["input_ids"][at, length - len(own) : length]
    return batch


def score(learner: Learner, task: Task) -> float:
    """Of the model as it stands, whether peft or we have trained it."""
    backbone = learner._course.backbone
    return mean_score(score_rows(backbone, task, encoded(backbone, task, "test"), Scratch()))
