# paper-probe on Qwen2-Audio, for a GPU. It has not been run on the real weights.
extends: paper-probe
model: Qwen/Qwen2-Audio-7B-Instruct
tasks:
  - {name: gsm8k, format: gsm8k, train: "${PARSP_DATA}/text/gsm8k/train.jsonl", options: {final_only: true}}
  # This model hears 30 s, and a few calls are longer.
  - &minds14
    name: minds14
    format: minds14
    instruction: What does the caller want?
    train: ${PARSP_DATA}/audio/MInDS-14/text/en-US.csv
    max_seconds: 30
  - {<<: *minds14, name: minds14 as text, options: {as_text: true}}
