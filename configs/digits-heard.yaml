# As digits-seen, on the joined model of speech-small, with the digits spoken and written.
extends: speech-small
zero_shot: true
scoring: minimal
anchors: []
task_defaults:
  format: spoken-digits
  instruction: What is said?
  train: ${PARSP_DATA}/audio/fsdd/recordings#train
  test: ${PARSP_DATA}/audio/fsdd/recordings#test
  max_train_rows: 96
tasks:
  - {name: spoken}
  - {name: written, options: {as_text: true}}
grid:
  # Attribution places the region, as it does in digits-seen.
  methods: [{label: parsp, projection: hard, media_layers: attributed}, lora]
