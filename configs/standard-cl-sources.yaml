# Order 1 with the protected subspace built from each source, on fewer and shorter rows than standard-cl-methods.
extends: standard-cl-methods
anchors:
  - {name: mmlu, format: mmlu, train: "${PARSP_DATA}/text/mmlu/val", max_train_rows: 32, max_text_tokens: 96}
task_defaults: {max_train_rows: 192, max_text_tokens: 20}
grid:
  methods:
    - &parsp {label: activations, projection: hard, calibration_rows: 32, memory_rows: 64, memory_positions: 512, gradient_rows: 32}
    - {<<: *parsp, label: gradients, source: gradients}
    - {<<: *parsp, label: both, source: both}
