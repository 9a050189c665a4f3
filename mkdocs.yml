site_name: jaxcoll
site_description: Fast collectives for JAX
site_dir: build/site
use_directory_urls: false # So that the site opens from a disk, with no server.
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
extra_css: [style.css]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # It would come from another host.
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_overloads: false
            separate_signature: true
            merge_init_into_class: true
            line_length: 80
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/training.md
      - guides/mpi.md
      - guides/cluster.md
      - guides/elastic.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/variables.md
      - reference/calls.md
      - reference/messages.md
      - reference/unchanged.md
      - reference/compression.md
      - reference/optimizer.md
      - reference/elastic.md
      - reference/launching.md
      - reference/faults.md
      - reference/tracing.md
      - reference/network.md
      - reference/security.md
      - reference/gpu.md
      - reference/migrating.md
  - Project:
      - performance.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
