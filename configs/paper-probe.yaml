# Table 9 and Figure 5, for a GPU. It has not been run on the real weights.
model: CofeAI/FLM-Audio
probe: {layers: [14, 27], rows: 256}

tasks:
  - {name: gsm8k, format: gsm8k, train: "${PARSP_DATA}/text/gsm8k/train.jsonl", options: {final_only: true}}
  - &minds14
    name: minds14
    format: minds14
    instruction: What does the caller want?
    train: ${PARSP_DATA}/audio/MInDS-14/text/en-US.csv
  # The control: the same requests in writing.
  - {<<: *minds14, name: minds14 as text, options: {as_text: true}}
