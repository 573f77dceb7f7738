# The probe on speech-small's joined model, with both controls. Spoken coffee orders stand in for MINDS-14's audio.
extends: speech-small
grid: null
anchors: []
probe: {layers: [15, 28], rows: 256, causal_rows: 24}

tasks:
  - name: gsm8k
    format: gsm8k
    options: {final_only: true}
    train: ${PARSP_DATA}/text/gsm8k/train.jsonl
    test: ${PARSP_DATA}/text/gsm8k/test.jsonl
  - name: spoken orders
    format: speech-to-intent
    options: {slot: coffeeDrink}
    instruction: Which drink is ordered?
    train: ${PARSP_DATA}/audio/coffee_orders/data/label/label.json#0-90%
    test: ${PARSP_DATA}/audio/coffee_orders/data/label/label.json#90-100%
  # Another text task.
  - name: written requests
    format: minds14
    options: {as_text: true}
    instruction: What does the caller want?
    train: ${PARSP_DATA}/audio/minds14_text/text/en-US.csv#0-90%
    test: ${PARSP_DATA}/audio/minds14_text/text/en-US.csv#90-100%
  # One task in both modalities.
  - &digits
    name: spoken digits
    format: spoken-digits
    instruction: What is said?
    train: ${PARSP_DATA}/audio/fsdd/recordings#train
    test: ${PARSP_DATA}/audio/fsdd/recordings#test
  - {<<: *digits, name: written digits, options: {as_text: true}}
