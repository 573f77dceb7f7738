# The random mask and the sparsity sweep, on the short stream of standard-cl-sources.
# The other ablation, without the null space, is mask-only in standard-cl-methods.
extends: standard-cl-sources
scoring: minimal
anchors:
  - {name: general, format: mmlu, train: "${PARSP_DATA}/text/mmlu/val", max_train_rows: 32, max_text_tokens: 96}
  - &mmlu
    name: mmlu
    format: mmlu
    test: ${PARSP_DATA}/text/mmlu/test
    metric: final-answer
    max_new_tokens: 8
    max_test_rows: 64
    max_text_tokens: 48
    options:
      # Those of the paper's Table 7.
      subjects: [global_facts, high_school_world_history, high_school_psychology, sociology,
                 elementary_mathematics, high_school_biology, conceptual_physics]
  - {<<: *mmlu, name: mmlu loss, metric: nll}
grid:
  methods:
    - &parsp {label: parsp, projection: hard, calibration_rows: 32, memory_rows: 64, memory_positions: 512}
    - {<<: *parsp, label: random-mask, mask: random}
    - {<<: *parsp, label: sparsity-0.1%, sparsity: 0.001}
    - {<<: *parsp, label: sparsity-1%, sparsity: 0.01}
    - {<<: *parsp, label: sparsity-17%, sparsity: 0.17}
    # Small regions need a higher rate: these are standard-cl-rates' choices.
    - {<<: *parsp, label: sparsity-0.1% lr=1e-2, sparsity: 0.001, lr: 1e-2}
    - {<<: *parsp, label: sparsity-1% lr=1e-2, sparsity: 0.01, lr: 1e-2}
