site_name: jaxbounds
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
use_directory_urls: false  # so that the built pages open from disk
hooks: [docs/_notebooks.py]
exclude_docs: "*.py*"
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_signatures.py]
            filters: public
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - index.md
  - Start:
      - walkthroughs/own-model.md
      - walkthroughs/transformer.md
      - walkthroughs/runs.md
      - walkthroughs/train-step.md
      - walkthroughs/colab.md
  - Tasks:
      - models.md
      - results.md
      - training.md
      - truncation.md
      - certificates.md
      - evaluate.md
      - ranking.md
      - command-line.md
      - extending.md
  - Findings:
      - fashion-mnist.md
      - reproductions.md
      - benchmarks.md
      - hardware.md
  - Proofs:
      - norms.md
      - papers/bartlett-2017.md
      - papers/neyshabur-2015.md
      - papers/neyshabur-2018.md
      - papers/ledent-2025.md
      - papers/taheri-2025.md
      - papers/baselines.md
  - Reference:
      - catalogue.md
      - glossary.md
      - api.md
      - architecture.md
