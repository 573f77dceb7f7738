# The ablations and the sparsity sweep, sized for two CPU cores.
extends: standard-cl-methods
grid:
  methods:
    - {label: parsp}
    - {label: random-mask, mask: random}
    - {label: no-null-space, null_space: false}
    - {label: no-anchor, protect_anchors: false}
    - {label: sparsity-0.1%, sparsity: 0.001}
    - {label: sparsity-1%, sparsity: 0.01}
    - {label: sparsity-17%, sparsity: 0.17}
