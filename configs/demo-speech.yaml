# Whisper's encoder is joined to SmolLM2, which then learns two tasks on synthetic sounds. A few minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
join:
  encoder: openai/whisper-tiny
  epochs: 3
  tasks:
    - {name: kinds, format: synthetic-sounds, instruction: "Which sound is this?", train: "#kinds:0-75%"}
method: {name: parsp, calibration_rows: 32, memory_positions: 512}

anchors:
  - {name: kinds, format: synthetic-sounds, instruction: "Which sound is this?", train: "#kinds:0-75%", test: "#kinds:75-100%"}
task_defaults: {format: synthetic-sounds}
tasks:
  - {name: glides, instruction: "Does the pitch go up or down?", train: "#glides:0-67%", test: "#glides:67-100%"}
  - {name: rhythms, instruction: "Is it steady or pulsing?", train: "#rhythms:0-67%", test: "#rhythms:67-100%"}

notes: |
  The sounds are synthetic tones and noise, not speech. The model is whisper-tiny's encoder and SmolLM2-135M, joined by a
  projector that was trained here on the anchor's rows alone; it is no published speech model.

  Try next:
    parsp audit {out}
    parsp probe demo-probe --out {out}-probe --set model={out}/joined-model
