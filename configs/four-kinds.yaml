# Questions on scans, reading, grounding and text, with VQA protected. Sized for two CPU cores.
extends: grounding-small
training: {rows_per_medium: 4}
scoring: minimal
tasks:
  # VQA-RAD's two files share pictures, so both shares come from one.
  - name: scans
    metric: vqa
    columns: {image: image_name, prompt: question, answer: answer}
    ignore_columns: ["*"]
    options: {media: "${PARSP_DATA}/vision/vqa_rad/images"}
    train: ${PARSP_DATA}/vision/vqa_rad/trainset.json#0-11%
    test: ${PARSP_DATA}/vision/vqa_rad/trainset.json#91-100%
  - name: plates
    format: imagefolder
    instruction: What does the number plate say?
    columns: {answer: text}
    ignore_columns: [state]
    train: ${PARSP_DATA}/vision/plates#0-25%
    test: ${PARSP_DATA}/vision/plates#82-100%
  - name: cells
    format: voc
    metric: grounding
    options: {names: [WBC]}
    train: ${PARSP_DATA}/vision/bccd#train
    test: ${PARSP_DATA}/vision/bccd#test
    max_train_rows: 128
    max_test_rows: 40
  - name: agnews
    format: cl-benchmark
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json
    max_train_rows: 192
    max_test_rows: 100
    max_text_tokens: 20
    cut: end
    epochs: 1

grid:
  methods: [parsp, lora, {label: lora-replay, name: lora, replay: 0.1}]
