# TRACE's order 7 on a few dozen rows a task: it shows that everything runs, and its scores mean little.
extends: paper-trace
model: HuggingFaceTB/SmolLM2-135M-Instruct
training: {epochs: 1, gradient_checkpointing: false}
zero_shot: false
anchors:
  - {name: general, format: mmlu, train: "${PARSP_DATA}/text/mmlu/val", max_train_rows: 96, max_text_tokens: 96}
task_defaults: {max_train_rows: 24, max_validation_rows: 4, max_test_rows: 24, max_text_tokens: 96, max_new_tokens: 32}
method: {projection: hard, sparsity: 0.17, calibration_rows: 24, memory_positions: 512}
grid: null
