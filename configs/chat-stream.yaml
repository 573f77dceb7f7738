# Dialogues with tools, then articles, then two tasks of intents. SmolLM2's template writes no tool calls, so give it
# one that does: --set chat_template=FILE, with the qwen2_5.jinja that the trl package ships.
model: HuggingFaceTB/SmolLM2-135M-Instruct
training: {batch_size: 2}
zero_shot: false
scoring: ends

tasks:
  - name: coffee orders
    train: ${PARSP_DATA}/text/taskmaster/train.jsonl
    test: ${PARSP_DATA}/text/taskmaster/test.jsonl
    metric: tool-calls
    max_train_rows: 16
    max_test_rows: 8
  - name: articles
    format: fictional-knowledge
    options: {articles: 2}
    train: ${PARSP_DATA}/text/fictional_knowledge/fictional_knowledge.json
    test: ${PARSP_DATA}/text/fictional_knowledge/fictional_knowledge.json#mem
    metric: cloze
    epochs: 12
  - &intents
    name: intents 1
    format: clinc
    options: {task: 1, intents: 4, rows: 24}
    train: ${PARSP_DATA}/text/clinc150/data_full.json#train
    test: ${PARSP_DATA}/text/clinc150/data_full.json#test
    max_test_rows: 48
  - {<<: *intents, name: intents 2, options: {task: 2, intents: 4, rows: 24}}

grid:
  methods: [parsp, {name: lora, lr: 5e-3}, {name: lora, lr: 2e-3}, {name: full, lr: 2e-4}]
