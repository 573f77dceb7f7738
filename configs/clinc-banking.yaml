# The intents of CLINC150 that look most alike: 28 of its 30 about banks and credit cards, as 7 tasks.
extends: clinc-30
task_defaults: {max_test_rows: 60}
tasks:
  - {name: t01, options: {task: 1, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t02, options: {task: 2, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t03, options: {task: 3, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t04, options: {task: 4, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t05, options: {task: 5, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t06, options: {task: 6, intents: 4, rows: 24, domains: [banking, credit_cards]}}
  - {name: t07, options: {task: 7, intents: 4, rows: 24, domains: [banking, credit_cards]}}
