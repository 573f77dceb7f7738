# Chooses each baseline's learning rate for standard-cl-methods: two short tasks, scored on their validation rows.
model: HuggingFaceTB/SmolLM2-135M-Instruct
training: {epochs: 1}
zero_shot: false

anchors:
  - {name: mmlu, format: mmlu, train: "${PARSP_DATA}/text/mmlu/val", max_train_rows: 64, max_text_tokens: 96}

task_defaults: {format: cl-benchmark, max_train_rows: 256, max_test_rows: 128, max_text_tokens: 20, cut: end}
tasks:
  - name: dbpedia
    train: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/dev.json
  - name: agnews
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/dev.json

grid:
  methods:
    - {name: lora, lr: 3e-4}
    - {name: lora, lr: 1e-3}
    - {name: lora, lr: 3e-3}
    - {name: full, lr: 3e-5}
    - {name: full, lr: 1e-4}
    - {label: mask-only lr=3e-4, lr: 3e-4, projection: hard, null_space: false, calibration_rows: 64}
    - {label: mask-only lr=1e-3, lr: 1e-3, projection: hard, null_space: false, calibration_rows: 64}
    - {label: parsp-paper lr=3e-4, name: parsp-paper, lr: 3e-4, calibration_rows: 64, memory_rows: 64}
    - {label: parsp-paper lr=1e-3, name: parsp-paper, lr: 1e-3, calibration_rows: 64, memory_rows: 64}
    - {name: osf, lr: 3e-5}
    - {name: osf, lr: 1e-4}
    - {name: osf, lr: 3e-4}
    # parsp at each size of region, with the options of standard-cl-ablations.
    - &parsp {label: parsp lr=1e-3, projection: hard, lr: 1e-3, calibration_rows: 32, memory_rows: 64, memory_positions: 512}
    - {<<: *parsp, label: parsp lr=3e-3, lr: 3e-3}
    - {<<: *parsp, label: sparsity-1% lr=3e-3, sparsity: 0.01, lr: 3e-3}
    - {<<: *parsp, label: sparsity-1% lr=1e-2, sparsity: 0.01, lr: 1e-2}
    - {<<: *parsp, label: sparsity-0.1% lr=1e-2, sparsity: 0.001, lr: 1e-2}
    - {<<: *parsp, label: sparsity-0.1% lr=3e-2, sparsity: 0.001, lr: 3e-2}
