# The stream of standard-cl-methods under the rivals in their authors' forms, at the rates of standard-cl-authors-rates.
extends: standard-cl-methods
scoring: minimal
grid:
  methods:
    - {label: o-lora authors, name: o-lora, lr: 3e-3}
    - {label: data authors, name: data, lr: 3e-3}
    - {label: data+replay authors, name: data, lr: 3e-3, replay: 0.02}
    - {label: parsp-paper masked, name: parsp-paper, lr: 1e-3, mask_again: true}
    - {label: parsp-paper lr=3e-5, name: parsp-paper, lr: 3e-5}
    - {label: parsp damped}
