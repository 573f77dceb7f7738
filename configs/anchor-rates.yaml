# Chooses each method's learning rate for anchor-small, by the loss on pictures held out of its training split.
model: HuggingFaceTB/SmolVLM-256M-Instruct
training: {epochs: 1, looking_weight: 0, rows_per_medium: 4}
zero_shot: false

anchors:
  - name: vqa
    format: vqa
    metric: vqa
    train: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#0-4%
tasks:
  - name: grounding
    format: refcoco
    metric: nll
    mirror: true
    train: ${PARSP_DATA}/vision/grounding/refcoco#val:0-28%
    test: ${PARSP_DATA}/vision/grounding/refcoco#val:70-100%

grid:
  methods:
    - &parsp {label: parsp lr=1e-3, lr: 1e-3, sparsity: 0.17, calibration_rows: 32, memory_rows: 32}
    - {<<: *parsp, label: parsp lr=3e-3, lr: 3e-3}
    - {<<: *parsp, label: mask-only lr=3e-4, lr: 3e-4, null_space: false}
    - {<<: *parsp, label: mask-only lr=1e-3, lr: 1e-3, null_space: false}
    - {name: lora, lr: 1e-3}
    - {name: lora, lr: 3e-3}
    - {name: full, lr: 1e-4}
    - {name: full, lr: 3e-4}
