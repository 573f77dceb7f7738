model: ./model
method: {stiffness: 0.1, max_disturbance: 10, lr: 1e-2}
training: {epochs: 30}
zero_shot: false
tasks:
  - {name: colours, train: data/colours.jsonl, test: data/colours-test.jsonl}
