site_name: fnloop
theme:
  name: readthedocs
  highlightjs: false # It would load scripts from a third party.
use_directory_urls: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_source: false
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_if_no_docstring: true
            members_order: alphabetical
            filters: ["!^_"]
nav:
  - Home: index.md
  - tutorial.md
  - recipes.md
  - metrics.md
  - training.md
  - logging.md
  - trackers.md
  - checkpoints.md
  - data.md
  - runs.md
  - rehearsal.md
  - long-runs.md
  - clusters.md
  - stores.md
  - format.md
  - processes.md
  - stack.md
  - plans.md
  - testing.md
  - examples.md
  - hugging-face.md
  - lightning.md
  - ignite.md
  - performance.md
  - architecture.md
  - limits.md
  - reference.md
