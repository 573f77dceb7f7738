# Chooses the settings of superni-100's baselines, on spare tasks.
extends: superni-100
tasks:
  - {name: t102, options: {task: 102}}
  - {name: t107, options: {task: 107}}
  - {name: t112, options: {task: 112}}
  - {name: t117, options: {task: 117}}
grid:
  methods: [wise-ft, kl-lora, keep-lora]
  settings: {method.lr: [3e-4, 1e-3, 3e-3]}
