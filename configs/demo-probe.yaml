# Which neurons a text task and a sound task share. It synthesises its sounds. A few minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
join:
  encoder: openai/whisper-tiny
  epochs: 3
  tasks:
    - {name: kinds, format: synthetic-sounds, instruction: "Which sound is this?", train: "#kinds:0-75%"}
probe: {layers: [15, 29], rows: 64, causal_rows: 16}

tasks:
  - {name: tickets (text), train: demo-data/tickets-train.jsonl, test: demo-data/tickets-test.jsonl}
  - name: kinds (sound)
    format: synthetic-sounds
    instruction: Which sound is this?
    train: "#kinds:0-75%"
    test: "#kinds:75-100%"
  # The control: a task that differs from the first, but not in modality.
  - {name: orders (text), train: demo-data/orders-train.jsonl, test: demo-data/orders-test.jsonl}

notes: |
  The texts and the sounds are synthetic, and the model is whisper-tiny's encoder joined to SmolLM2-135M just now. This
  shows how to read a probe; it says nothing about published speech models.
