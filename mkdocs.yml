site_name: jaxrobust
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - index.md
  - evaluating.md
  - pytorch.md
  - recipes.md
  - checks.md
  - adaptive.md
  - minimum.md
  - queries.md
  - attacks.md
  - onnx.md
  - scale.md
  - reports.md
  - migrating.md
  - extending.md
  - architecture.md
  - benchmarks.md
  - api.md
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
