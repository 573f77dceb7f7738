# cifar100-small under every method. The settings were chosen on held-out pictures.
# er-res and a-gem keep a tenth of the supplement's rows.
extends: cifar100-small
scoring: ends
grid:
  methods:
    - {label: fine-tuning, name: full, optimiser: sgd, lr: 0.05}
    - {label: gpm, name: gpm, threshold: 0.9}
    - {label: gpcns, name: gpcns, threshold: 0.9}
    - {label: sgp+gpcns, name: sgp+gpcns, threshold: 0.9}
    - {label: gpcns unscaled, name: gpcns, threshold: 0.9, alpha: null}
    - {label: sgp, name: sgp, threshold: 0.9}
    - {label: trgp, name: trgp, threshold: 0.9}
    - {label: gpm+gpcns, name: gpm+gpcns, threshold: 0.9}
    - {label: trgp+gpcns, name: trgp+gpcns, threshold: 0.9}
    - {label: cgp, name: cgp, threshold: 0.9}
    - {label: fs-dgpm, name: fs-dgpm, threshold: 0.9}
    - {label: owm, name: owm, alpha: 1e-2}
    - {label: adam-nscl, name: adam-nscl}
    - {label: er-res, name: er-res, optimiser: sgd, lr: 0.05, buffer_rows: 200}
    - {label: a-gem, name: a-gem, optimiser: sgd, lr: 0.05, buffer_rows: 200}
    - {label: multitask, name: multitask, optimiser: sgd, lr: 0.05}
