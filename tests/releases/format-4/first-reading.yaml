model: ./model
method: {name: lora, rank: 1}
tasks:
  - {name: passages, train: data/passages.jsonl, test: data/passages.jsonl, reading: 1, metric: nll}
