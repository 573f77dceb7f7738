# Two real tasks on GPT-2, which has no chat template. A few minutes on two CPU cores.
model: openai-community/gpt2
method: {name: parsp, projection: hard, calibration_rows: 64, memory_rows: 64}
training: {epochs: 1}

task_defaults: {format: cl-benchmark, max_train_rows: 256, max_test_rows: 64, max_text_tokens: 20, cut: end}
tasks:
  - name: agnews
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json
  - name: dbpedia
    train: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/test.json
