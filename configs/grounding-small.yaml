# A model that cannot ground learns to: 200 pictures of blood to train on, others to score, and VQA protected.
model: HuggingFaceTB/SmolVLM-256M-Instruct
zero_shot: false

anchors:
  - name: vqa
    format: vqa
    metric: vqa
    train: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#0-2%
    test: ${PARSP_DATA}/vision/vqa/v2_OpenEnded_mscoco_train2014_questions.json#92-100%

tasks:
  - name: cells
    format: voc
    metric: grounding
    options: {names: [WBC]}
    train: ${PARSP_DATA}/vision/bccd#train
    test: ${PARSP_DATA}/vision/bccd#test
