# Teaches the rows of probe-digits under two methods, so that the probe can show what teaching changes.
model: HuggingFaceTB/SmolVLM-256M-Instruct
scoring: minimal
task_defaults: {format: drawn-digits, train: drawn, instruction: "Which digit is this? Answer in one word."}
tasks:
  - {name: drawn, test: drawn}
  - {name: typed, test: drawn, options: {as_text: true}}
grid:
  methods: [{label: parsp, projection: hard}, lora]
