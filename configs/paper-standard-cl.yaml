# Tables 1 and 6 on Standard CL with Table 5's settings, for a GPU. The rivals have their default rates.
model: meta-llama/Llama-3.1-8B
training: {epochs: 3, gradient_checkpointing: true}
scoring: ends

anchors:
  # The paper's Task 0.
  - name: general
    format: mmlu
    train: ${PARSP_DATA}/text/mmlu/val
    options:
      subjects: [global_facts, high_school_world_history, high_school_psychology, sociology,
                 elementary_mathematics, high_school_biology, conceptual_physics]

# Validation rows are split off the training file, since the benchmark's dev file is a copy of its test file.
task_defaults: {format: cl-benchmark, metric: exact-match-official, max_train_rows: 1000, max_validation_rows: 500, max_test_rows: 500}
tasks:
  - name: dbpedia
    train: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/test.json
  - name: amazon
    train: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/test.json
  - name: yahoo
    train: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/test.json
  - name: agnews
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json

grid:
  methods:
    - {label: parsp, lr: 3e-6, projection: hard, sparsity: 0.05}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
  orders:
    order1: [dbpedia, amazon, yahoo, agnews]
    order2: [dbpedia, amazon, agnews, yahoo]
    order3: [yahoo, amazon, agnews, dbpedia]
