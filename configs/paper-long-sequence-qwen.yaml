# paper-long-sequence on the second model of Table 5.
extends: paper-long-sequence
model: Qwen/Qwen2.5-7B
grid:
  methods:
    - {label: parsp, lr: 3e-5, projection: hard, sparsity: 0.17}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
