# The stream of standard-cl-methods, with the protected subspace built from each source.
extends: standard-cl-methods
grid:
  methods:
    - parsp
    - {label: gradients, source: gradients}
    - {label: both, source: both}
