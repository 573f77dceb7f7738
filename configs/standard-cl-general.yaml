# General ability before and after order 1, sized for two CPU cores.
extends: standard-cl-methods
scoring: minimal
anchors:
  - name: general
    format: mmlu
    train: ${PARSP_DATA}/text/mmlu/val
    max_text_tokens: 96
    options:
      subjects: [global_facts, high_school_world_history, high_school_psychology, sociology,
                 elementary_mathematics, high_school_biology, conceptual_physics]
  - &mmlu {name: mmlu, format: mmlu, metric: final-answer, test: "${PARSP_DATA}/text/mmlu/test",
      max_new_tokens: 8, max_test_rows: 64, max_text_tokens: 160}
  - {<<: *mmlu, name: mmlu loss, metric: nll}
  - &bbh {name: bbh, format: bbh, metric: final-answer, test: "${PARSP_DATA}/text/bbh",
      max_new_tokens: 8, max_test_rows: 64, max_text_tokens: 160}
  - {<<: *bbh, name: bbh loss, metric: nll}
  - &agieval {name: agieval, format: agieval, metric: final-answer, test: "${PARSP_DATA}/text/agieval",
      max_new_tokens: 8, max_test_rows: 64, max_text_tokens: 160}
  - {<<: *agieval, name: agieval loss, metric: nll}
  - &gsm8k {name: gsm8k, format: gsm8k, metric: final-answer, test: "${PARSP_DATA}/text/gsm8k/test.jsonl",
      max_new_tokens: 256, max_test_rows: 16, max_text_tokens: 160}
  - {<<: *gsm8k, name: gsm8k loss, metric: nll}
grid:
  methods: [{label: parsp, projection: hard}, {label: random-mask, projection: hard, mask: random}, {label: lora, name: lora, lr: 1e-3}]
