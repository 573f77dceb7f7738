# CoIN, with the pictures beside Instructions_Original.
# Written from the benchmark's scripts, and never run on its files.
model: llava-hf/llava-1.5-7b-hf
training: {epochs: 1}
zero_shot: false

task_defaults: {format: visual-instructions}
tasks:
  - name: ScienceQA
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/ScienceQA/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/ScienceQA/test.json
    metric: letter
    options: {media: ../..}
  - name: TextVQA
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/TextVQA/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/TextVQA/val.json
    metric: coin-textvqa
    options: {media: ../.., references: ../../TextVQA/TextVQA_0.5.1_val.json}
  - name: ImageNet
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/ImageNet/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/ImageNet/test.json
    metric: coin-imagenet
    options: {media: ../..}
  - name: GQA
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/GQA/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/GQA/test.json
    options: {media: ../..}
  - name: VizWiz
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/VizWiz/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/VizWiz/val.json
    options: {media: ../..}
  - name: Grounding
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/Grounding/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/Grounding/test.json
    metric: coin-grounding
    options: {media: ../..}
  - name: VQAv2
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/VQAv2/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/VQAv2/val.json
    options: {media: ../..}
  - name: OCRVQA
    train: ${PARSP_DATA}/vision/CoIN/Instructions_Original/OCRVQA/train.json
    test: ${PARSP_DATA}/vision/CoIN/Instructions_Original/OCRVQA/test.json
    options: {media: ../..}
