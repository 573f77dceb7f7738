# The abilities of MLLM-CL. Its own scorer for Math asks a hosted model; final-answer stands in.
# Written from the benchmark's scripts, and never run on its files.
model: llava-hf/llava-1.5-7b-hf
training: {epochs: 1}
zero_shot: false

task_defaults: {format: visual-instructions}
tasks:
  - name: OCR
    train: ${PARSP_DATA}/vision/MLLM-CL/OCR/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/OCR_test/test.json
    metric: mllm-cl-ocr
  - name: Math
    train: ${PARSP_DATA}/vision/MLLM-CL/Math/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/Math_test/test.json
    metric: final-answer
  - name: VP
    train: ${PARSP_DATA}/vision/MLLM-CL/VP/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/VP_test/test.json
    metric: mllm-cl-ability
  - name: APP
    train: ${PARSP_DATA}/vision/MLLM-CL/APP/train.json
    test: ${PARSP_DATA}/vision/MLLM-CL/APP_test/test.json
    metric: mllm-cl-ability
