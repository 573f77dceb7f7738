model: ./picture-model
adapter: smolvlm-halves
method: {name: lora, rank: 2, lr: 3e-2}
training: {epochs: 80}
zero_shot: false
tasks:
  - {name: boxes, train: data/boxes.jsonl, test: data/boxes.jsonl, metric: grounding}
