site_name: jaxinfer
site_description: LLM inference as a pure JAX function
use_directory_urls: false
hooks: [docs/mkdocs_hooks.py]  # it makes every path below relative to this file
watch: [README.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins: [search]

# These only make the site read Markdown as GitHub does. The pages use no syntax that MkDocs alone knows.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: README.md
  - Guides:
      - docs/guides/generating.md
      - docs/guides/chat.md
      - docs/guides/sampling.md
      - docs/guides/tools.md
      - docs/guides/engine.md
      - docs/guides/serving.md
      - docs/guides/quantization.md
      - docs/guides/speculation.md
      - docs/guides/training.md
      - docs/guides/lora.md
      - docs/guides/inspection.md
      - docs/guides/evaluation.md
      - docs/guides/parallelism.md
      - docs/guides/notebooks.md
      - docs/guides/migrating.md
      - docs/guides/troubleshooting.md
  - Reference:
      - API: [docs/reference/api.md]  # the hook adds the generated pages that this one links to
      - docs/reference/command.md
      - docs/reference/models.md
      - docs/reference/performance.md
      - docs/reference/limits.md
      - docs/reference/support.md
  - Internals:
      - docs/internals/architecture.md
      - docs/internals/kernels.md
      - docs/internals/adding_a_family.md
      - docs/internals/testing.md
      - CONTRIBUTING.md
