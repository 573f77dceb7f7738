# Tables 1 and 6 on the Long Sequence benchmark, for a GPU.
extends: paper-standard-cl
tasks:
  - name: mnli
    train: ${PARSP_DATA}/text/cl_benchmark/NLI/MNLI/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/NLI/MNLI/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/NLI/MNLI/test.json
  - name: cb
    train: ${PARSP_DATA}/text/cl_benchmark/NLI/CB/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/NLI/CB/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/NLI/CB/test.json
  - name: wic
    train: ${PARSP_DATA}/text/cl_benchmark/WiC/WiC/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/WiC/WiC/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/WiC/WiC/test.json
  - name: copa
    train: ${PARSP_DATA}/text/cl_benchmark/COPA/COPA/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/COPA/COPA/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/COPA/COPA/test.json
  - name: qqp
    train: ${PARSP_DATA}/text/cl_benchmark/QQP/QQP/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/QQP/QQP/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/QQP/QQP/test.json
  - name: boolqa
    train: ${PARSP_DATA}/text/cl_benchmark/BoolQA/BoolQA/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/BoolQA/BoolQA/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/BoolQA/BoolQA/test.json
  - name: rte
    train: ${PARSP_DATA}/text/cl_benchmark/NLI/RTE/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/NLI/RTE/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/NLI/RTE/test.json
  - name: imdb
    train: ${PARSP_DATA}/text/cl_benchmark/SC/IMDB/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/SC/IMDB/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/SC/IMDB/test.json
  - name: yelp
    train: ${PARSP_DATA}/text/cl_benchmark/SC/yelp/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/SC/yelp/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/SC/yelp/test.json
  - name: amazon
    train: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/SC/amazon/test.json
  - name: sst-2
    train: ${PARSP_DATA}/text/cl_benchmark/SC/SST-2/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/SC/SST-2/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/SC/SST-2/test.json
  - name: dbpedia
    train: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/dbpedia/test.json
  - name: agnews
    train: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/agnews/test.json
  - name: multirc
    train: ${PARSP_DATA}/text/cl_benchmark/MultiRC/MultiRC/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/MultiRC/MultiRC/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/MultiRC/MultiRC/test.json
  - name: yahoo
    train: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/train.json#0-90%
    validation: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/train.json#90-100%
    test: ${PARSP_DATA}/text/cl_benchmark/TC/yahoo/test.json

grid:
  methods:
    - {label: parsp, lr: 3e-6, projection: hard, sparsity: 0.17}
    - lora
    - {label: lora+replay, name: lora, replay: 0.02}
    - o-lora
    - data
    - {label: data+replay, name: data, replay: 0.02}
    - osf
  orders:
    order4: [mnli, cb, wic, copa, qqp, boolqa, rte, imdb, yelp, amazon, sst-2, dbpedia, agnews, multirc, yahoo]
    order5: [multirc, boolqa, wic, mnli, cb, copa, qqp, rte, imdb, sst-2, dbpedia, agnews, yelp, amazon, yahoo]
    order6: [yelp, amazon, mnli, cb, copa, qqp, rte, imdb, sst-2, dbpedia, agnews, yahoo, multirc, boolqa, wic]
