model: ./picture-model
method: {sparsity: 0.5, rank: 2, lr: 2e-2}
zero_shot: false
tasks:
  - {name: naming, train: data/naming.jsonl, test: data/naming.jsonl, metric: nll}
  - {name: boxes, train: data/boxes.jsonl, test: data/boxes.jsonl, metric: grounding}
