# Chooses the settings of cifar100-methods: its first three tasks, scored on held-out training pictures.
extends: cifar100-small
training: {epochs: 6}
task_defaults:
  train: ${PARSP_DATA}/vision/cifar100/train.npz#0-60%
  test: ${PARSP_DATA}/vision/cifar100/train.npz#60-100%
tasks:
  - {name: split 1, classes: 1/10}
  - {name: split 2, classes: 2/10}
  - {name: split 3, classes: 3/10}
grid:
  methods:
    - {name: full, optimiser: sgd, lr: 0.01}
    - {name: full, optimiser: sgd, lr: 0.05}
    - {name: full, optimiser: sgd, lr: 0.2}
    - {name: gpm, lr: 0.01}
    - {name: gpm, lr: 0.05}
    - {name: gpm, lr: 0.2}
    - {name: gpm, lr: 0.05, threshold: 0.9}
    - {name: gpm, lr: 0.2, threshold: 0.9}
    - {name: gpm, lr: 0.05, threshold: 0.8}
    - {name: sgp+gpcns, lr: 0.2}
    - {name: sgp+gpcns, lr: 0.05, threshold: 0.9}
    - {name: sgp+gpcns, lr: 0.05, threshold: 0.8}
    - {name: sgp+gpcns, alpha: 1.5}
    - {name: sgp+gpcns, alpha: 10}
    - {name: gpcns, gradient_rows: 64}
    - {name: gpcns, gradient_rows: null}
    - {name: owm, alpha: 1e-4}
    - {name: owm, alpha: 1e-3}
    - {name: owm, alpha: 1e-2}
    - {name: adam-nscl, lr: 1e-4}
    - {name: adam-nscl, lr: 1e-3}
