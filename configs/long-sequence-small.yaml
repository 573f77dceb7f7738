# Order 4, all 15 tasks at 17%, sized for two CPU cores.
extends: paper-long-sequence
model: HuggingFaceTB/SmolLM2-135M-Instruct
training: {epochs: 1, gradient_checkpointing: false}
zero_shot: false
anchors:
  - {name: general, format: mmlu, train: "${PARSP_DATA}/text/mmlu/val", max_train_rows: 96, max_text_tokens: 96}
task_defaults: {metric: accuracy, max_train_rows: 192, max_validation_rows: 8, max_test_rows: 100, max_text_tokens: 40}
grid:
  methods:
    - {label: parsp, projection: hard, sparsity: 0.17, calibration_rows: 64, memory_rows: 96}
    - {label: lora+replay, name: lora, replay: 0.02}
  orders:
    order4: [mnli, cb, wic, copa, qqp, boolqa, rte, imdb, yelp, amazon, sst-2, dbpedia, agnews, multirc, yahoo]
