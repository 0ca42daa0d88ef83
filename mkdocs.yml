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
  - Walk-throughs:
      - walkthroughs/own-model.md
      - walkthroughs/transformer.md
      - walkthroughs/runs.md
      - walkthroughs/train-step.md
      - certificates.md
      - extending.md
      - walkthroughs/colab.md
      - glossary.md
  - Models and results:
      - models.md
      - transformers.md
      - results.md
      - slips.md
      - catalogue.md
      - measured-gains.md
      - curvature.md
      - spectral-shape.md
      - truncation.md
      - compression.md
      - training.md
  - Many runs:
      - evaluate.md
      - checkpoints.md
      - datasets.md
      - ranking.md
      - studies.md
      - command-line.md
  - Findings:
      - zoo.md
      - fashion-mnist.md
      - resnet18.md
      - reproductions.md
      - benchmarks.md
      - hardware.md
  - Proofs:
      - papers/bartlett-2017.md
      - papers/neyshabur-2015.md
      - papers/neyshabur-2018.md
      - papers/ledent-2025.md
      - papers/taheri-2025.md
      - papers/baselines.md
      - matrix-norms.md
      - convolutions.md
      - rounding.md
  - Reference:
      - api.md
      - architecture.md
