# The stream of superni-100 under the rival that did best in superni-rates.
extends: superni-100
method: {name: keep-lora, lr: 3e-3}
