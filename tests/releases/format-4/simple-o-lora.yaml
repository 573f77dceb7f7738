model: ./model
method: {name: o-lora, form: simple, rank: 1}
zero_shot: false
tasks:
  - {name: colours, train: data/colours.jsonl, test: data/colours-test.jsonl}
  - {name: animals, train: data/animals.jsonl, test: data/animals-test.jsonl, metric: nll}
