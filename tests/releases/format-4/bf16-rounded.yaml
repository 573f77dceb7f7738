model: ./model
dtype: bfloat16
method: {name: lora, rank: 1}
training: {round_each_task: true}
zero_shot: false
tasks:
  - {name: colours, train: data/colours.jsonl, test: data/colours-test.jsonl}
  - {name: animals, train: data/animals.jsonl, test: data/animals-test.jsonl, metric: nll}
