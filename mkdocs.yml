site_name: mbpo-tf
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built pages also open from disk

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  site/hooks.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorial: getting-started.md
  - How to:
      - own-environments.md
      - spaces.md
      - real-machine.md
      - control.md
      - extending.md
      - runs.md
      - studies.md
      - report.md
      - offline.md
      - datasets.md
      - estimates.md
      - models.md
      - exporting.md
  - Reference:
      - config.md
      - api.md
      - algorithm.md
      - papers.md
      - architecture.md
      - changelog.md
  - Measurements:
      - results.md
      - benchmarks.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
