# The stream of clinc-30 with poor training rows: a fifth have a wrong label, and four come ten times more.
# It runs both ways: training every row, and skipping those that look mislabelled.
extends: clinc-30
grid:
  settings: {training.skip_mislabelled: [false, true]}
tasks:
  - {name: t01, options: {task: 1, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t02, options: {task: 2, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t03, options: {task: 3, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t04, options: {task: 4, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t05, options: {task: 5, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t06, options: {task: 6, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t07, options: {task: 7, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t08, options: {task: 8, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t09, options: {task: 9, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t10, options: {task: 10, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t11, options: {task: 11, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t12, options: {task: 12, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t13, options: {task: 13, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t14, options: {task: 14, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t15, options: {task: 15, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t16, options: {task: 16, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t17, options: {task: 17, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t18, options: {task: 18, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t19, options: {task: 19, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t20, options: {task: 20, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t21, options: {task: 21, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t22, options: {task: 22, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t23, options: {task: 23, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t24, options: {task: 24, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t25, options: {task: 25, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t26, options: {task: 26, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t27, options: {task: 27, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t28, options: {task: 28, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t29, options: {task: 29, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
  - {name: t30, options: {task: 30, intents: 5, rows: 24, mislabelled: 20, copies: 10}}
