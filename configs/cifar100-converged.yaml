# The first three tasks of cifar100-small, trained until they fit their pictures: does the merger with GPCNS help then?
extends: cifar100-small
scoring: ends
training: {epochs: 25}
tasks:
  - {name: split 1, classes: 1/10}
  - {name: split 2, classes: 2/10}
  - {name: split 3, classes: 3/10}
grid:
  methods:
    - {label: fine-tuning, name: full, optimiser: sgd, lr: 0.05}
    - {label: sgp, name: sgp, threshold: 0.9}
    - {label: gpcns, name: gpcns, threshold: 0.9}
    - {label: sgp+gpcns, name: sgp+gpcns, threshold: 0.9}
