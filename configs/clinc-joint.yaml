# The rows of clinc-30 as one task: the ceiling for that stream. The test rows are another sample of the same size.
extends: clinc-30
method: {name: lora, rank: 16, alpha: 32, lr: 1e-3}
training: {batch_size: 32}
tasks:
  - {name: all, options: {tasks: 30, intents: 5, rows: 24}, max_test_rows: 1200}
