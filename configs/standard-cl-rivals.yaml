# The stream of standard-cl-methods under the paper's rivals and peft's OSF, at their default rates.
extends: standard-cl-methods
grid:
  methods:
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
