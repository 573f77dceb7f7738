# Tables 1 and 6 on TRACE, for a GPU.
extends: paper-standard-cl
training: {epochs: 5}
max_tokens: 4096
task_defaults: {format: trace, max_train_rows: 5000, max_test_rows: null}
tasks:
  - name: c-stance
    metric: final-answer
    train: ${PARSP_DATA}/text/trace/C-STANCE/train.json
    validation: ${PARSP_DATA}/text/trace/C-STANCE/eval.json
    test: ${PARSP_DATA}/text/trace/C-STANCE/test.json
  - name: fomc
    metric: final-answer
    train: ${PARSP_DATA}/text/trace/FOMC/train.json
    validation: ${PARSP_DATA}/text/trace/FOMC/eval.json
    test: ${PARSP_DATA}/text/trace/FOMC/test.json
  - name: meetingbank
    metric: rouge-l-stemmed
    train: ${PARSP_DATA}/text/trace/MeetingBank/train.json
    validation: ${PARSP_DATA}/text/trace/MeetingBank/eval.json
    test: ${PARSP_DATA}/text/trace/MeetingBank/test.json
  - name: py150
    metric: edit-similarity
    train: ${PARSP_DATA}/text/trace/Py150/train.json
    validation: ${PARSP_DATA}/text/trace/Py150/eval.json
    test: ${PARSP_DATA}/text/trace/Py150/test.json
  - name: scienceqa
    metric: final-answer
    train: ${PARSP_DATA}/text/trace/ScienceQA/train.json
    validation: ${PARSP_DATA}/text/trace/ScienceQA/eval.json
    test: ${PARSP_DATA}/text/trace/ScienceQA/test.json
  - name: numglue-cm
    metric: final-answer
    train: ${PARSP_DATA}/text/trace/NumGLUE-cm/train.json
    validation: ${PARSP_DATA}/text/trace/NumGLUE-cm/eval.json
    test: ${PARSP_DATA}/text/trace/NumGLUE-cm/test.json
  - name: numglue-ds
    metric: final-answer
    train: ${PARSP_DATA}/text/trace/NumGLUE-ds/train.json
    validation: ${PARSP_DATA}/text/trace/NumGLUE-ds/eval.json
    test: ${PARSP_DATA}/text/trace/NumGLUE-ds/test.json
  - name: 20minuten
    metric: sari
    train: ${PARSP_DATA}/text/trace/20Minuten/train.json
    validation: ${PARSP_DATA}/text/trace/20Minuten/eval.json
    test: ${PARSP_DATA}/text/trace/20Minuten/test.json

grid:
  methods:
    - {label: parsp, lr: 1e-5, projection: hard, sparsity: 0.17}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
  orders:
    order7: [c-stance, fomc, meetingbank, py150, scienceqa, numglue-cm, numglue-ds, 20minuten]
