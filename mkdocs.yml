site_name: qworkbench
site_dir: build/docs
use_directory_urls: false  # so that the built pages open from a folder, with no server
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/mkdocs_hooks.py]
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - concepts.md
  - Tasks:
      - fit-my-memory.md
      - llama-cpp-and-vllm.md
      - publish.md
      - judge-a-download.md
      - keeping.md
      - colab.md
      - teaching.md
  - Reference:
      - workbench.md
      - python.md
      - api.md
      - commands.md
      - models.md
      - text.md
      - methods.md
      - The scorecard: scorecard.md
      - measuring.md
      - tasks.md
      - diagnosing.md
      - runtime.md
      - formats.md
      - performance.md
      - troubleshooting.md
  - Other tools:
      - from-autogptq.md
      - from-lightcompress.md
      - from-ipex-llm.md
      - from-fastchat.md
      - from-lightllm.md
  - The code:
      - extending.md
      - architecture.md
