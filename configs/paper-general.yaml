# Tables 2 and 7: general ability before and after order 1, by accuracy and by loss, for a GPU. Prompts are zero-shot.
extends: paper-standard-cl
scoring: minimal
anchors:
  - name: general
    format: mmlu
    train: ${PARSP_DATA}/text/mmlu/val
    options:
      subjects: [global_facts, high_school_world_history, high_school_psychology, sociology,
                 elementary_mathematics, high_school_biology, conceptual_physics]
  - &mmlu {name: mmlu, format: mmlu, metric: final-answer, test: "${PARSP_DATA}/text/mmlu/test",
      max_new_tokens: 8}
  - {<<: *mmlu, name: mmlu loss, metric: nll}
  - &bbh {name: bbh, format: bbh, metric: final-answer, test: "${PARSP_DATA}/text/bbh",
      max_new_tokens: 8}
  - {<<: *bbh, name: bbh loss, metric: nll}
  - &agieval {name: agieval, format: agieval, metric: final-answer, test: "${PARSP_DATA}/text/agieval",
      max_new_tokens: 8}
  - {<<: *agieval, name: agieval loss, metric: nll}
  - &gsm8k {name: gsm8k, format: gsm8k, metric: final-answer, test: "${PARSP_DATA}/text/gsm8k/test.jsonl",
      max_new_tokens: 256}
  - {<<: *gsm8k, name: gsm8k loss, metric: nll}
grid:
  methods:
    - {label: parsp, lr: 3e-6, projection: hard, sparsity: 0.05}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
    - {label: random-mask, lr: 3e-6, projection: hard, mask: random}
  orders:
    order1: [dbpedia, amazon, yahoo, agnews]
