# 20-split MiniImageNet with Table 3 of the GPCNS supplement, for a GPU. One folder a class, of 600 pictures each.
# Over 20 tasks, the default threshold_step would reach a threshold of 1.
model: untrained:reduced-resnet18
dtype: float32
# The supplement gives no schedule, so this one is ours.
training: {epochs: 100, batch_size: 64, patience: 15, warmup: 0.01, max_grad_norm: 5}
task_defaults:
  format: label-folders
  train: ${PARSP_DATA}/vision/miniimagenet#0-81.67%
  validation: ${PARSP_DATA}/vision/miniimagenet#81.67-83.33%
  test: ${PARSP_DATA}/vision/miniimagenet#83.33-100%
tasks:
  - {name: split 1, classes: 1/20}
  - {name: split 2, classes: 2/20}
  - {name: split 3, classes: 3/20}
  - {name: split 4, classes: 4/20}
  - {name: split 5, classes: 5/20}
  - {name: split 6, classes: 6/20}
  - {name: split 7, classes: 7/20}
  - {name: split 8, classes: 8/20}
  - {name: split 9, classes: 9/20}
  - {name: split 10, classes: 10/20}
  - {name: split 11, classes: 11/20}
  - {name: split 12, classes: 12/20}
  - {name: split 13, classes: 13/20}
  - {name: split 14, classes: 14/20}
  - {name: split 15, classes: 15/20}
  - {name: split 16, classes: 16/20}
  - {name: split 17, classes: 17/20}
  - {name: split 18, classes: 18/20}
  - {name: split 19, classes: 19/20}
  - {name: split 20, classes: 20/20}

grid:
  methods:
    - {label: fine-tuning, name: full, optimiser: sgd, lr: 0.1}
    - {label: multitask, name: multitask, optimiser: sgd, lr: 0.1}
    - {label: er-res, name: er-res, optimiser: sgd, lr: 0.1, buffer_rows: 500}
    - {label: a-gem, name: a-gem, optimiser: sgd, lr: 0.1, buffer_rows: 500}
    - {label: owm, name: owm, lr: 0.1}
    - {label: adam-nscl, name: adam-nscl, lr: 5e-5}
    - {label: gpm, name: gpm, lr: 0.1, memory_rows: 100, threshold_step: 0.001}
    - {label: trgp, name: trgp, lr: 0.1, memory_rows: 100, threshold_step: 0.001}
    - {label: sgp, name: sgp, lr: 0.1, alpha: 1, memory_rows: 100, threshold_step: 0.001}
    - {label: gpcns, name: gpcns, lr: 0.1, alpha: 3, threshold_step: 0.001}
    - {label: gpcns unscaled, name: gpcns, lr: 0.1, alpha: null, threshold_step: 0.001}
    - {label: gpm+gpcns, name: gpm+gpcns, lr: 0.1, alpha: 1, memory_rows: 100, threshold_step: 0.001}
    - {label: trgp+gpcns, name: trgp+gpcns, lr: 0.1, alpha: 1, memory_rows: 100, threshold_step: 0.001}
    - {label: sgp+gpcns, name: sgp+gpcns, lr: 0.1, alpha: 1, memory_rows: 100, threshold_step: 0.001}
