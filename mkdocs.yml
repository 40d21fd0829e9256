site_name: attn-dispatch
site_dir: build/site
use_directory_urls: false  # so that the pages open from a folder, with no server
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette: {primary: blue grey}

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - def_list
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_symbol_type_heading: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: [__all__, source]
            line_length: 88
            docstring_section_style: list
            docstring_options: {warnings: false}  # One entry may describe "q, k, v" together.

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - glossary.md
  - Guides:
      - guides/finetuning.md
      - guides/diffusion.md
      - guides/research.md
      - guides/pretraining.md
      - guides/serving.md
  - Using it:
      - The meaning of a call: api.md
      - migration.md
      - architectures.md
      - transformer_engine.md
      - mods.md
      - recipes.md
      - modules.md
      - training.md
      - tools.md
      - inference.md
      - parallel.md
  - Routing and speed:
      - overrides.md
      - tuning.md
      - cli.md
      - devices.md
      - matrix.md
      - performance.md
  - API reference:
      - reference/core.md
      - reference/layers.md
      - reference/integrations.md
  - Inside:
      - architecture.md
      - kernels.md
      - hopper.md
      - backends.md
      - testing.md
