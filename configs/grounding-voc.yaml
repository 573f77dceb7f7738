# As grounding-small, on photographs: Pascal VOC's objects that are alone of their class. 25-50% is for validation.
extends: grounding-small
tasks:
  - name: objects
    format: voc
    metric: grounding
    train: ${PARSP_DATA}/vision/voc2007#0-25%
    test: ${PARSP_DATA}/vision/voc2007#88-100%
