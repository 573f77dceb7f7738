# The rows of clinc-30 in their order, but as one file that does not say where a task ends.
extends: clinc-30
tasks:
  - {name: all, options: {tasks: 30, intents: 5, rows: 24}, max_test_rows: 1200, find_boundaries: true}
