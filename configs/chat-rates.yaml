# The dialogues of chat-stream at further rates of the baselines. It needs the same chat_template.
extends: chat-stream
tasks:
  - name: coffee orders
    train: ${PARSP_DATA}/text/taskmaster/train.jsonl
    test: ${PARSP_DATA}/text/taskmaster/test.jsonl
    metric: tool-calls
    max_train_rows: 16
    max_test_rows: 8
grid:
  methods: [{name: full, lr: 1e-4}, {name: full, lr: 5e-4}]
