# The stream of standard-cl-methods with a cost on depth, to set beside that grid's parsp.
extends: standard-cl-methods
grid:
  methods:
    - {label: parsp-shallow, projection: hard, depth_cost: 1}
