# The cognitive-anchor experiment on 24 pictures that it draws itself. A few minutes on two CPU cores.
model: HuggingFaceTB/SmolVLM-256M-Instruct
# Four digits for a box. A map is not learned in so few steps.
adapter: smolvlm-centred
method: {name: parsp, projection: hard, sparsity: 0.1, calibration_rows: 32, memory_rows: 32, memory_positions: 512}
training: {epochs: 2, rows_per_medium: 8}
zero_shot: false

anchors:
  - {name: questions, format: drawn-shapes, metric: vqa, train: "#questions:0-25%", test: "#questions:75-100%"}
tasks:
  - {name: grounding, format: drawn-shapes, metric: grounding, train: "#boxes:0-75%", test: "#boxes:75-100%"}

notes: |
  The pictures are synthetic, and each phrase names its corner, so this shows the machinery and is no benchmark.
  The anchor's column shows what is left of the model's answers to questions after it has learned to write boxes.

  Try next:
    parsp audit {out}
    parsp run demo-vision --out {out}-mask --set method.null_space=false
    parsp compare {out} {out}-mask
