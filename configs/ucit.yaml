# UCIT. For MCITlib's file names, change train and test with --set.
# Written from the benchmark's scripts, and never run on its files.
model: llava-hf/llava-1.5-7b-hf
training: {epochs: 1}
zero_shot: false

task_defaults: {format: visual-instructions}
tasks:
  - name: ImageNet-R
    train: ${PARSP_DATA}/vision/UCIT/instructions/ImageNet-R/train.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/ImageNet-R/test_3000.json
    options: {media: ../../datasets}
  - name: ArxivQA
    train: ${PARSP_DATA}/vision/UCIT/instructions/ArxivQA/train_4w.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/ArxivQA/test_3000.json
    options: {media: ../../datasets}
  - name: VizWiz
    train: ${PARSP_DATA}/vision/UCIT/instructions/VizWiz/train.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/VizWiz/test_3000.json
    metric: cider
    options: {media: ../../datasets, references: val_coco_type_3000.json}
  - name: IconQA
    train: ${PARSP_DATA}/vision/UCIT/instructions/IconQA/train.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/IconQA/test_3000.json
    options: {media: ../../datasets}
  - name: CLEVR
    train: ${PARSP_DATA}/vision/UCIT/instructions/CLEVR/train_4w.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/CLEVR/test_3000.json
    options: {media: ../../datasets}
  - name: Flickr30k
    train: ${PARSP_DATA}/vision/UCIT/instructions/Flickr30k/train_brief_4w.json
    test: ${PARSP_DATA}/vision/UCIT/instructions/Flickr30k/test_3000.json
    metric: cider
    options: {media: ../../datasets, references: val_coco_type_3000.json}
