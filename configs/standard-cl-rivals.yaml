# The stream of standard-cl-methods under LoRA with replay and peft's OSF, at the rates that standard-cl-rates chose.
extends: standard-cl-methods
scoring: minimal
grid:
  methods:
    - {label: lora+replay, name: lora, lr: 1e-3, replay: 0.02}
    - {label: osf, name: osf, lr: 3e-5}
