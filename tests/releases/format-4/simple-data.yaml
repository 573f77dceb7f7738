model: ./model
method: {name: data, form: simple, low_rank: 1, high_rank: 1, components: 1, lr: 2e-2}
zero_shot: false
tasks:
  - {name: colours, train: data/colours.jsonl, test: data/colours-test.jsonl}
  - {name: animals, train: data/animals.jsonl, test: data/animals-test.jsonl, metric: nll}
