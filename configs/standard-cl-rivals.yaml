# The stream of standard-cl-methods under the paper's rivals and peft's OSF, at their default rates but for o-lora's.
extends: standard-cl-methods
grid:
  methods:
    - {label: lora+replay, name: lora, replay: 0.02}
    - {label: o-lora, name: o-lora, lr: 3e-3}
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
