# Figures 3 and 4: the ablations and the sparsity sweep on order 1, for a GPU.
extends: paper-standard-cl
grid:
  methods:
    - {label: parsp, projection: hard, lr: 3e-6}
    - {label: random-mask, lr: 3e-6, projection: hard, mask: random}
    - {label: no-null-space, lr: 3e-6, projection: hard, null_space: false}
    - {label: no-anchor, projection: hard, lr: 3e-6, protect_anchors: false}
    - {label: sparsity-0.1%, lr: 3e-6, projection: hard, sparsity: 0.001}
    - {label: sparsity-1%, lr: 3e-6, projection: hard, sparsity: 0.01}
    - {label: sparsity-17%, lr: 3e-6, projection: hard, sparsity: 0.17}
  orders:
    order1: [dbpedia, amazon, yahoo, agnews]
