# The cognitive-anchor study, sized for two CPU cores. The rates were chosen on held-out pictures. docs/benchmarks.md lists the data.
model: HuggingFaceTB/SmolVLM-256M-Instruct
training: {epochs: 1, looking_weight: 0, rows_per_medium: 16}

anchors:
  # The two shares have no picture in common.
  - name: vqa
    format: vqa
    metric: vqa
    train: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#0-4%
    test: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#74-100%
    max_test_rows: 400

tasks:
  - name: grounding
    format: refcoco
    metric: grounding
    mirror: true
    train:
      - ${PARSP_DATA}/vision/grounding/refcoco#val
      - ${PARSP_DATA}/vision/grounding/refcoco+#val:0-25%
    test:
      - ${PARSP_DATA}/vision/grounding/refcoco#testA
      - ${PARSP_DATA}/vision/grounding/refcoco#testB
      - ${PARSP_DATA}/vision/grounding/refcoco+#testA
      - ${PARSP_DATA}/vision/grounding/refcoco+#testB
    max_test_rows: 400
  # UMD-i stands in for AGD20K. The shares have no physical object in common.
  - name: affordance
    format: agd20k
    metric: affordance
    epochs: 2
    train: ${PARSP_DATA}/vision/affordance/umd_as_agd20k/Seen#0-70%
    test: ${PARSP_DATA}/vision/affordance/umd_as_agd20k/Seen#70-100%

grid:
  methods:
    - &parsp {label: parsp, projection: hard, lr: 1e-3, sparsity: 0.17, calibration_rows: 32, memory_rows: 96}
    - {<<: *parsp, label: mask-only, lr: 1e-3, null_space: false}
    - {label: lora, name: lora, lr: 3e-3}
    - {label: full, name: full, lr: 1e-4}
