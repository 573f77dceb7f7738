# Chooses settings on 24 tasks of superni-100, without their test rows.
extends: superni-100
task_defaults:
  train: ${PARSP_DATA}/text/superni/tasks#0-64%
  test: ${PARSP_DATA}/text/superni/tasks#64-80%
  max_test_rows: 48
tasks:
  - {name: t033, options: {task: 33}}
  - {name: t060, options: {task: 60}}
  - {name: t036, options: {task: 36}}
  - {name: t093, options: {task: 93}}
  - {name: t014, options: {task: 14}}
  - {name: t095, options: {task: 95}}
  - {name: t040, options: {task: 40}}
  - {name: t056, options: {task: 56}}
  - {name: t048, options: {task: 48}}
  - {name: t076, options: {task: 76}}
  - {name: t002, options: {task: 2}}
  - {name: t018, options: {task: 18}}
  - {name: t054, options: {task: 54}}
  - {name: t013, options: {task: 13}}
  - {name: t032, options: {task: 32}}
  - {name: t059, options: {task: 59}}
  - {name: t087, options: {task: 87}}
  - {name: t053, options: {task: 53}}
  - {name: t016, options: {task: 16}}
  - {name: t045, options: {task: 45}}
  - {name: t072, options: {task: 72}}
  - {name: t021, options: {task: 21}}
  - {name: t084, options: {task: 84}}
  - {name: t075, options: {task: 75}}
