site_name: lit_ppo
# `make docs` copies the pages and the files that they link to here, in the checkout's layout, so that links work in both.
docs_dir: build/manual
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false # but for the plug-ins' base classes, since most other methods are not public
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - docs/tutorial.md
  - docs/configuration.md
  - docs/environments.md
  - docs/simulators.md
  - docs/networks.md
  - docs/algorithms.md
  - docs/sparse-rewards.md
  - docs/agents.md
  - docs/runs.md
  - docs/commands.md
  - docs/extending.md
  - docs/architecture.md
  - docs/api.md
  - docs/results.md
  - CHANGELOG.md
