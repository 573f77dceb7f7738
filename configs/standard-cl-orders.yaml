# Orders 2 and 3 for parsp and for full, its closest rival on order 1.
extends: standard-cl-methods
scoring: minimal
grid:
  methods: [{label: parsp, projection: hard}, {label: full, name: full, lr: 3e-5}]
  orders:
    order2: [dbpedia, amazon, agnews, yahoo]
    order3: [yahoo, amazon, agnews, dbpedia]
