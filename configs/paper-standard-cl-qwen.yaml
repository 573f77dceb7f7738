# paper-standard-cl on the second model of Table 5.
extends: paper-standard-cl
model: Qwen/Qwen2.5-7B
grid:
  methods:
    - {label: parsp, lr: 3e-5, projection: hard, sparsity: 0.05}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
