# The whole 10-split CIFAR-100 with Table 3 of the GPCNS supplement, for a GPU.
extends: cifar100-small
dtype: float32
# The supplement gives no schedule, so this one is ours.
training: {epochs: 100, batch_size: 64, patience: 15, warmup: 0.01, dropout: true}
task_defaults:
  train: ${PARSP_DATA}/vision/cifar-100-binary/train.bin#0-95%
  validation: ${PARSP_DATA}/vision/cifar-100-binary/train.bin#95-100%
  test: ${PARSP_DATA}/vision/cifar-100-binary/test.bin

grid:
  methods:
    - {label: fine-tuning, name: full, optimiser: sgd, lr: 0.05}
    - {label: multitask, name: multitask, optimiser: sgd, lr: 0.05}
    - {label: er-res, name: er-res, optimiser: sgd, lr: 0.05, buffer_rows: 2000}
    - {label: a-gem, name: a-gem, optimiser: sgd, lr: 0.05, buffer_rows: 2000}
    - {label: owm, name: owm, lr: 0.01}
    - {label: adam-nscl, name: adam-nscl, lr: 1e-4}
    - {label: gpm, name: gpm, lr: 0.01}
    - {label: trgp, name: trgp, lr: 0.01}
    - {label: sgp, name: sgp, lr: 0.05, alpha: 5}
    - {label: gpcns, name: gpcns, lr: 0.05, alpha: 5}
    - {label: gpcns unscaled, name: gpcns, lr: 0.05, alpha: null}
    - {label: gpm+gpcns, name: gpm+gpcns, lr: 0.05, alpha: 1.5}
    - {label: trgp+gpcns, name: trgp+gpcns, lr: 0.05, alpha: 1.5}
    - {label: sgp+gpcns, name: sgp+gpcns, lr: 0.05, alpha: 1.5}
