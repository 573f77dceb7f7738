# A speech-LLM of our own learns two spoken tasks and a written one. Sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
join:
  encoder: openai/whisper-tiny
  # One token for a whole clip. From 240 clips, the model does not learn to find a word among dozens of tokens.
  frames_per_token: 750
  pooling: peak
  epochs: 3
  tasks:
    - &digits
      name: digits
      format: spoken-digits
      instruction: What is said?
      train: ${PARSP_DATA}/audio/fsdd/recordings#train
    - {name: sentences, format: librispeech, instruction: "What is said?", train: "${PARSP_DATA}/audio/librispeech"}

training: {epochs: 3}
zero_shot: false
anchors:
  - {<<: *digits, test: "${PARSP_DATA}/audio/fsdd/recordings#test"}
tasks:
  # Split by speaker.
  - name: keywords
    format: label-folders
    instruction: Which command is this?
    train: ${PARSP_DATA}/audio/speech_commands#0-75%
    test: ${PARSP_DATA}/audio/speech_commands#75-100%
    epochs: 5
    lr: 2e-3
  - name: coffee
    format: speech-to-intent
    options: {slot: coffeeDrink}
    instruction: Which drink is ordered?
    train: ${PARSP_DATA}/audio/coffee_orders/data/label/label.json#0-80%
    test: ${PARSP_DATA}/audio/coffee_orders/data/label/label.json#80-100%
    epochs: 7
    lr: 2e-3
  - name: agnews
    format: cl-benchmark
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json
    max_train_rows: 192
    max_test_rows: 100
    max_text_tokens: 20
    cut: end
    epochs: 1

grid:
  methods: [{label: parsp, calibration_rows: 64, memory_rows: 128}, lora]
