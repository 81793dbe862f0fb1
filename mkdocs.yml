site_name: Feint
site_description: Find out how robust an image classifier really is.
use_directory_urls: false # so that site/index.html opens without a server
exclude_docs: |
  *.py
  __pycache__/
watch: [src, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false # the default loads web fonts
  features: [content.code.copy, navigation.sections]
  palette:
    primary: blue grey

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/generate_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstring_extension.py]
            filters: ["!^_", "^__call__$"]
            members_order: source
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: false

# generate_pages.py adds index.md, changelog.md, contributing.md and a page for each attack.
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Load a model: models.md
      - Load a model as it was saved: saved-models.md
      - Attack a zero-shot model: zero-shot.md
      - Load data and labels: data.md
      - Evaluate: evaluate.md
      - Run an attack: attacks.md
      - Fit a patch or a universal perturbation: universal.md
      - Attack the uploaded file: source-files.md
      - Transfer to other models: transfer.md
      - Attack a black box: black-boxes.md
      - Attack a multi-label model: multi-label.md
      - Attack an embedding model: embeddings.md
      - Evaluate an ONNX model: onnx.md
      - Use defences and metrics: defences.md
      - Run a study: studies.md
      - Read and verify a report: report.md
      - Compare and export: compare.md
      - Resume and distribute: long-runs.md
      - Train: training.md
      - Evaluate abstention: abstention.md
      - Migrate: migrating.md
      - Extend: extending.md
  - Background:
      - Method: method.md
      - Backends: backends.md
      - Guarantees: guarantees.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Command line: command-line.md
      - Run directory: run-directory.md
      - feint: reference/feint.md
      - feint.attacks: [Overview: reference/attacks.md]
      - feint.defences: reference/defences.md
      - feint.metrics: reference/metrics.md
      - feint.nets: reference/nets.md
      - feint.report: reference/report.md
      - feint.extension: reference/extension.md
  - Project:
      - Contributing: contributing.md
      - Changelog: changelog.md
