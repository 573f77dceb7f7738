# The cognitive-anchor study at the defaults, with the objects of Pascal VOC to ground.
model: HuggingFaceTB/SmolVLM-256M-Instruct
zero_shot: false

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
    format: voc
    metric: grounding
    train: ${PARSP_DATA}/vision/voc2007#0-25%
    test: ${PARSP_DATA}/vision/voc2007#88-100%
  # UMD-i stands in for AGD20K. The shares have no physical object in common.
  - name: affordance
    format: agd20k
    metric: affordance
    epochs: 2
    train: ${PARSP_DATA}/vision/affordance/umd_as_agd20k/Seen#0-70%
    test: ${PARSP_DATA}/vision/affordance/umd_as_agd20k/Seen#70-100%

grid:
  methods:
    - parsp
    - {label: lora, name: lora, lr: 2e-3}
    - {label: full, name: full, lr: 1e-4}
    - {label: mask-only, projection: hard, null_space: false}
