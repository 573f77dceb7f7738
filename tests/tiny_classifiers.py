"""Tiny timm classifiers with random weights, and pictures whose class is their colour."""

import numpy as np
import torch
import transformers
from PIL import Image

from parsp_mm import Example, Learner, Task
from parsp_mm.data.media.images import image_file

SIDE = 16
ARCHITECTURES = {
    "resnet": ("resnet18", {"channels": [8, 8, 16, 24], "layers": [1, 1, 1, 1], "zero_init_last": False}),
    "vit": ("vit_tiny_patch16_224", {"img_size": SIDE, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}),
    "grouped": ("resnext50_32x4d", {"layers": [1, 1, 1, 1], "channels": [16] * 4, "cardinality": 2}),
}
COLOURS = {
    "warm": {"red": (220, 30, 30), "yellow": (220, 220, 30), "pink": (240, 150, 200)},
    "cold": {"blue": (30, 30, 220), "green": (30, 200, 30)},
    "plain": {"black": (20, 20, 20), "white": (235, 235, 235)},
}


def save(folder, family="resnet"):
    name, arguments = ARCHITECTURES[family]
    preprocessing = {"input_size": [3, SIDE, SIDE], "crop_pct": 1.0, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = transformers.TimmWrapperConfig(
        architecture=name, model_args=arguments, num_labels=4, pretrained_cfg=preprocessing
    )
    torch.manual_seed(0)
    model = transformers.TimmWrapperForImageClassification(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.dim() == 1 else weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return folder


def examples(name, count, seed=0):
    generator, colours = np.random.default_rng(seed), list(COLOURS[name].items())
    rows = []
    for answer, colour in (colours[index % len(colours)] for index in range(count)):
        pixels = (colour + generator.normal(0, 40, (SIDE, SIDE, 3))).clip(0, 255).astype(np.uint8)
        rows.append(Example("", answer, image=image_file(Image.fromarray(pixels))))
    return rows


def task(name, rows=12, **settings):
    return Task(name, examples(name, rows), examples(name, 6, seed=1), **settings)


def learner(folder, method, **training):
    return Learner.from_pretrained(folder, method=method, training={"epochs": 2, "batch_size": 6} | training)
