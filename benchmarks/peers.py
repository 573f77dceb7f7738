"""LoRA as users train it today: peft, under transformers' `Trainer` or TRL's `SFTTrainer`."""

from tempfile import TemporaryDirectory
from typing import Any

from parsp_mm import Learner, Task
from parsp_mm.model.evaluation import mean_score, score_rows
from parsp_mm.scratch import Scratch

from .harness import Figures, encoded

EPOCHS, BATCH_SIZE, RATE = 3, 8, 1e-3


def with_lora(learner: Learner) -> Any:
    import peft

    return peft.get_peft_model(learner.model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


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
        "num_train_epochs": EPOCHS,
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
    rows: Any = learner.encode(task)
    with TemporaryDirectory() as folder:
        if trainer == "SFTTrainer":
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


def score(learner: Learner, task: Task) -> float:
    """Of the model as it stands, whether peft or we have trained it."""
    backbone = learner._course.backbone
    return mean_score(score_rows(backbone, task, encoded(backbone, task, "test"), Scratch()))
