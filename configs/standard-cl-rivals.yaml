# The stream of standard-cl-methods under the paper's rivals and peft's OSF, at the rates that standard-cl-rates chose.
extends: standard-cl-methods
scoring: minimal
grid:
  methods:
    - {label: lora+replay, name: lora, lr: 1e-3, replay: 0.02}
    - {label: o-lora, name: o-lora, form: simple, lr: 3e-3}
    - {label: data, name: data, form: simple, lr: 3e-3}
    - {label: data+replay, name: data, form: simple, lr: 3e-3, replay: 0.02}
    - {label: osf, name: osf, lr: 3e-5}
    # The rates above are too high for these two over four tasks.
    - {label: o-lora lr=1e-3, name: o-lora, form: simple, lr: 1e-3}
    - {label: data lr=1e-3, name: data, form: simple, lr: 1e-3}
