# The stream of clinc-30 under LoRA that replays a tenth of all old rows, at the rate that clinc-rates chose.
extends: clinc-30
method: {name: lora, replay: 0.1, lr: 1e-3}
