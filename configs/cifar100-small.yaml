# 10-split CIFAR-100 on a tenth of its pictures, sized for two CPU cores. docs/benchmarks.md describes the files.
model: untrained:small-alexnet
method: {name: sgp+gpcns, threshold: 0.9}
training: {epochs: 5, batch_size: 32, max_grad_norm: 5, dropout: false}

task_defaults:
  format: image-arrays
  train: ${PARSP_DATA}/vision/cifar100/train.npz
  test: ${PARSP_DATA}/vision/cifar100/test.npz
tasks:
  - {name: split 1, classes: 1/10}
  - {name: split 2, classes: 2/10}
  - {name: split 3, classes: 3/10}
  - {name: split 4, classes: 4/10}
  - {name: split 5, classes: 5/10}
  - {name: split 6, classes: 6/10}
  - {name: split 7, classes: 7/10}
  - {name: split 8, classes: 8/10}
  - {name: split 9, classes: 9/10}
  - {name: split 10, classes: 10/10}
