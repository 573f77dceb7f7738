# The five domains of MLLM-CL.
# Written from the benchmark's scripts, and never run on its files.
model: llava-hf/llava-1.5-7b-hf
training: {epochs: 1}
zero_shot: false

task_defaults: {format: visual-instructions}
tasks:
  - name: RS
    train: ${PARSP_DATA}/vision/MLLM-CL/RS/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/RS/test.json
    metric: mllm-cl-scene
  - name: Med
    train: ${PARSP_DATA}/vision/MLLM-CL/Med/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/Med/test.json
    metric: mllm-cl-medical
  - name: AD
    train: ${PARSP_DATA}/vision/MLLM-CL/AD/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/AD/test.json
    metric: mllm-cl-scene
  - name: Sci
    train: ${PARSP_DATA}/vision/MLLM-CL/Sci/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/Sci/test.json
    metric: mllm-cl-science
  - name: Fin
    train: ${PARSP_DATA}/vision/MLLM-CL/Fin/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/Fin/test.json
    metric: mllm-cl-finance
