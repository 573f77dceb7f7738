# The stream of standard-cl-small under the paper's methods, with less scoring.
# The baselines' rates were chosen on validation rows.
model: HuggingFaceTB/SmolLM2-135M-Instruct
training: {epochs: 1}
zero_shot: false
scoring: ends

anchors:
  - name: mmlu
    format: mmlu
    train: ${PARSP_DATA}/text/mmlu/val
    test: ${PARSP_DATA}/text/mmlu/test
    metric: nll
    max_test_rows: 64
    max_text_tokens: 96
    options:
      # The paper's Task 0.
      subjects: [global_facts, high_school_world_history, high_school_psychology, sociology,
                 elementary_mathematics, high_school_biology, conceptual_physics]

task_defaults: {format: cl-benchmark, max_train_rows: 256, max_test_rows: 100, max_text_tokens: 40, cut: end}
tasks:
  - name: dbpedia
    train: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/test.json
  - name: amazon
    train: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/test.json
  - name: yahoo
    train: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/test.json
  - name: agnews
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json

grid:
  methods:
    - {label: parsp, projection: hard}
    - {label: parsp damped}
    - {label: lora, name: lora, lr: 1e-3}
    - {label: lora+replay, name: lora, lr: 1e-3, replay: 0.02}
    - {label: o-lora, name: o-lora, lr: 3e-3}
    - {label: data, name: data, lr: 3e-3}
    - {label: osf, name: osf, lr: 3e-5}
    - {label: mask-only, name: parsp, projection: hard, null_space: false, lr: 3e-4}
    - {label: full, name: full, lr: 3e-5}
    - {label: parsp-paper, name: parsp-paper, lr: 1e-3}
