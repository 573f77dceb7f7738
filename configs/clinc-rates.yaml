# Chooses the rate of clinc-30's baseline: three tasks from another division of the intents, scored on validation rows.
extends: clinc-30
task_defaults:
  format: clinc
  train: ${PARSP_DATA}/text/clinc150/data_full.json#train
  test: ${PARSP_DATA}/text/clinc150/data_full.json#val
  max_test_rows: 40
tasks:
  - {name: t01, options: {task: 1, intents: 5, rows: 24, seed: 1}}
  - {name: t02, options: {task: 2, intents: 5, rows: 24, seed: 1}}
  - {name: t03, options: {task: 3, intents: 5, rows: 24, seed: 1}}
grid:
  methods: [{name: lora, replay: 0.1}]
  settings: {method.lr: [3e-4, 1e-3, 3e-3]}
