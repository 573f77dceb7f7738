site_name: parsp-mm
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Jobs: [teach.md, life.md, serving.md, trainers.md, scale.md, backbones.md, vision.md, speech.md, probe.md, classifiers.md]
  - Look up: [data.md, metrics.md, benchmarks.md, config.md, runs.md, python.md, limits.md]
  - Reference: [reference/commands.md, reference/config.md, reference/python.md]
  - Background: [method.md, baselines.md, results.md, architecture.md]
