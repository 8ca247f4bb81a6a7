site_name: jaxrobust
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - index.md
  - Evaluating:
      - evaluating.md
      - goals.md
      - time.md
      - recipes.md
  - Models and data:
      - pytorch.md
      - onnx.md
      - sequences.md
      - tables.md
      - migrating.md
  - Results:
      - reports.md
      - checks.md
      - papers.md
  - Other protocols:
      - adaptive.md
      - minimum.md
      - certificates.md
      - queries.md
      - attacks.md
      - training.md
      - scale.md
  - Reference:
      - glossary.md
      - api.md
      - benchmarks.md
      - extending.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 3
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
