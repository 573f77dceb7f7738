# Three seeds of six methods, and a small buffer. Run it into the folder of cifar100-methods, and their first seed is shared.
extends: cifar100-small
scoring: ends
grid:
  seeds: [0, 1, 2]
  methods:
    - {label: fine-tuning, name: full, optimiser: sgd, lr: 0.05}
    - {label: gpm, name: gpm, threshold: 0.9}
    - {label: gpcns, name: gpcns, threshold: 0.9}
    - {label: sgp+gpcns, name: sgp+gpcns, threshold: 0.9}
    - {label: cgp, name: cgp, threshold: 0.9}
    - {label: fs-dgpm, name: fs-dgpm, threshold: 0.9}
    - {label: fs-dgpm with 200 rows, name: fs-dgpm, threshold: 0.9, buffer_rows: 200}
