site_name: Reapex
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens without a server
exclude_docs: _site/
hooks: [docs/_site/api_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, content.code.copy]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src, shims]
          options:
            docstring_style: null  # plain Markdown
            extensions: [docs/_site/docstrings.py]
            preload_modules: [apex]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - guide/first-run.md
      - guide/optimize.md
      - guide/trainers.md
      - guide/precision.md
      - guide/several-gpus.md
      - guide/migrating.md
      - guide/clients.md
      - guide/slow-steps.md
      - guide/warnings.md
  - Reference:
      - reference/modules.md
      - reference/paths.md
      - reference/benchmarks.md
      - Mixed precision: [reference/amp.md, reference/fp16_utils.md]
      - Optimizers: [reference/optimizers.md, reference/muon.md, reference/sharded_optimizers.md]
      - apex.nn:
          - reference/nn/loss.md
          - reference/nn/norm.md
          - reference/nn/mlp.md
          - reference/nn/rotary.md
          - reference/nn/float8.md
      - Apex's layers and losses:
          - reference/normalization.md
          - reference/group_norm.md
          - reference/layers.md
          - reference/softmax.md
          - reference/rope.md
          - reference/rnn.md
          - reference/cross_entropy.md
          - reference/focal_loss.md
          - reference/transducer.md
          - reference/openfold.md
      - Parallelism: [reference/parallel.md, reference/batch_norm.md, reference/transformer.md, reference/spatial.md]
      - Tools: [reference/pyprof.md, reference/sparsity.md]
  - Development:
      - development/architecture.md
      - development/glossary.md
      - development/testing.md
      - development/adding-an-operation.md
      - development/adding-a-pattern.md
