# Chooses each method's learning rate for anchor-small, on pictures held out of its training split.
model: HuggingFaceTB/SmolVLM-256M-Instruct
training: {epochs: 1, rows_per_medium: 4}
zero_shot: false

anchors:
  - name: vqa
    format: vqa
    metric: vqa
    train: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#0-4%
tasks:
  - name: grounding
    format: refcoco
    metric: grounding
    mirror: true
    train: ${PARSP_DATA}/vision/grounding/refcoco#val:0-70%
    test: ${PARSP_DATA}/vision/grounding/refcoco#val:70-100%

grid:
  methods:
    - {label: parsp lr=2e-3, lr: 2e-3, sparsity: 0.17, calibration_rows: 32, memory_rows: 66}
