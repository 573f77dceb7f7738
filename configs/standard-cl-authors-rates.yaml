# Chooses the rates of standard-cl-authors, as standard-cl-rates does for the other methods.
extends: standard-cl-rates
scoring: minimal
task_defaults: {max_test_rows: 100}
grid:
  methods:
    - {name: o-lora, lr: 3e-4}
    - {name: o-lora, lr: 1e-3}
    - {name: o-lora, lr: 3e-3}
    - {name: o-lora, lr: 1e-2}
    - {name: data, lr: 3e-4}
    - {name: data, lr: 1e-3}
    - {name: data, lr: 3e-3}
    - {name: data, lr: 1e-2}
    - &printed {label: printed lr=3e-6, name: parsp-paper, lr: 3e-6, calibration_rows: 32, memory_rows: 64}
    - {<<: *printed, label: printed lr=3e-5, lr: 3e-5}
    - &masked {<<: *printed, label: masked lr=3e-5, lr: 3e-5, mask_again: true}
    - {<<: *masked, label: masked lr=3e-4, lr: 3e-4}
    - {<<: *masked, label: masked lr=1e-3, lr: 1e-3}
