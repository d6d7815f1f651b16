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
  - Start:
      - docs/tutorial.md
      - docs/switching.md
  - Train:
      - docs/configuration.md
      - docs/environments.md
      - docs/simulators.md
      - docs/tensor-envs.md
      - docs/networks.md
      - docs/memory.md
      - docs/sets-and-graphs.md
      - docs/tasks.md
      - docs/fine-tuning.md
      - docs/resuming.md
      - docs/clusters.md
  - Algorithms:
      - docs/algorithms.md
      - docs/self-imitation.md
      - docs/exploration.md
      - docs/demonstrations.md
      - docs/several-agents.md
      - docs/games.md
      - docs/cost-limits.md
      - docs/batch-size.md
  - Experiments:
      - docs/metrics.md
      - docs/wandb.md
      - docs/experiments.md
      - docs/reports.md
      - docs/commands.md
      - docs/safety.md
  - Change the algorithm:
      - docs/extending.md
      - docs/testing.md
      - docs/lightning.md
      - docs/architecture.md
      - docs/api.md
  - Figures:
      - docs/speed.md
      - docs/results.md
  - CHANGELOG.md
