# The same digits, drawn and typed: which neurons see, which read, and which answer? It needs no data.
model: HuggingFaceTB/SmolVLM-256M-Instruct
probe: {positions: [answer, media], causal_rows: 0}
task_defaults: {format: drawn-digits, train: drawn, instruction: "Which digit is this? Answer in one word."}
tasks:
  - {name: drawn}
  - {name: typed, options: {as_text: true}}
