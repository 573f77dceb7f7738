# Table 8, for a GPU. The paper's method is mask-only; `parsp` adds the null space. The rates are the defaults.
model: BAAI/RoboBrain2.5-4B
adapter: robobrain-2.5
training: {epochs: 3, gradient_checkpointing: true}

anchors:
  # Pictures of val2014, which RefCOCO never uses. The two shares have none in common.
  - name: vqa
    format: vqa
    metric: vqa
    train: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_val2014_questions.json#0-50%
    test: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_val2014_questions.json#50-100%
    max_train_rows: 256
    max_test_rows: 500

task_defaults: {max_train_rows: 1000, max_test_rows: 500}
tasks:
  - name: grounding
    format: refcoco
    metric: grounding
    train: ["${PARSP_DATA}/vision/grounding/refcoco#train", "${PARSP_DATA}/vision/grounding/refcoco+#train"]
    test: ["${PARSP_DATA}/vision/grounding/refcoco#val", "${PARSP_DATA}/vision/grounding/refcoco+#val"]
  # Only AGD20K's test images have maps, so they are divided again.
  - name: affordance
    format: agd20k
    metric: affordance
    train: ${PARSP_DATA}/vision/AGD20K/Seen#0-70%
    test: ${PARSP_DATA}/vision/AGD20K/Seen#70-100%

grid:
  methods: [{label: parsp, projection: hard}, {label: mask-only, projection: hard, null_space: false}, lora, full]
