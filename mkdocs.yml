site_name: jaxcheck
site_description: Calibrated Bayesian model checks on JAX
site_dir: build/site

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: public
            show_root_toc_entry: false
            show_source: false
            separate_signature: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
  - toc:
      permalink: true

extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@4/tex-mml-chtml.js

nav:
  - index.md
  - Tutorials:
      - tutorials/first-check.md
      - tutorials/choosing.md
  - How-to guides:
      - how-to/models.md
      - how-to/first-look.md
      - how-to/checks.md
      - how-to/statistics.md
      - how-to/validation.md
      - how-to/fitting.md
      - how-to/calibration.md
      - how-to/scale.md
      - how-to/evidence.md
      - how-to/coming-from.md
  - Theory:
      - theory/index.md
      - theory/predictive.md
      - theory/plugin.md
      - theory/supremum.md
      - theory/partial.md
      - theory/learned-density.md
      - theory/score.md
      - theory/conditional.md
      - theory/holdout.md
      - theory/calibrated.md
      - theory/draw-validation.md
  - Reference:
      - reference/jaxcheck.md
      - reference/stats.md
      - reference/evidence.md
      - reference/plots.md
      - reference/kernels.md
      - reference/status.md
      - reference/checkpoint-format.md
  - Studies:
      - studies/normal-mean.md
      - studies/optimising.md
      - studies/shrinkage.md
  - performance.md
  - bibliography.md
