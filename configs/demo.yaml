# Three small synthetic tasks, made by demo-data/generate.py. A few minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  - {name: tickets, train: demo-data/tickets-train.jsonl, test: demo-data/tickets-test.jsonl}
  - {name: orders, train: demo-data/orders-train.jsonl, test: demo-data/orders-test.jsonl}
  - {name: home, train: demo-data/home-train.jsonl, test: demo-data/home-test.jsonl}

notes: |
  The three tasks are synthetic. Read down a column to see what was kept of one while the others were learned.

  Try next (after `make demo`, first run `source .venv/bin/activate`):
    parsp ask {out} "Order: We will have four muffins."
    parsp audit {out}
    parsp run demo --out {out}-lora --set method.name=lora
    parsp compare {out} {out}-lora
    parsp learn {out} --name mine --train my-rows.csv --test my-test-rows.csv
