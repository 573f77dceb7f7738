# speech-small scores keywords on the last quarter of the speakers. These runs score each of the other three.
extends: speech-small
tasks:
  - &fold
    name: first
    format: label-folders
    instruction: Which command is this?
    train: ${PARSP_DATA}/audio/speech_commands#25-100%
    test: ${PARSP_DATA}/audio/speech_commands#0-25%
    epochs: 5
    lr: 2e-3
  - <<: *fold
    name: second
    train: ["${PARSP_DATA}/audio/speech_commands#0-25%", "${PARSP_DATA}/audio/speech_commands#50-100%"]
    test: ${PARSP_DATA}/audio/speech_commands#25-50%
  - <<: *fold
    name: third
    train: ["${PARSP_DATA}/audio/speech_commands#0-50%", "${PARSP_DATA}/audio/speech_commands#75-100%"]
    test: ${PARSP_DATA}/audio/speech_commands#50-75%

grid:
  orders: {first: [first], second: [second], third: [third]}
