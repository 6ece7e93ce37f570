# The manual as a static site. ./dev docs builds it.
site_name: shardlm
site_description: >-
  One C++ program that fine-tunes and runs Hugging Face language models over MPI, on any number of
  CPUs or GPUs.
# The site's address. Without one, pages have no canonical URL and no OpenGraph or Twitter tags.
site_url: !ENV [SHARDLM_SITE_URL, ""]
site_dir: build/site
# Links then work from a folder too, with no server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  custom_dir: tools/site
  # A `logo` here, as a PNG or JPEG in docs/, becomes the picture of those tags too.
  favicon: icon.svg
  # The theme's own would come from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

extra:
  generator: false

hooks: [tools/site/table_bars.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Quick start: quickstart.md
  - Running:
      - Models: models.md
      - GGUF files: gguf.md
      - Batch jobs: batches.md
      - Serving: serving.md
      - The chat page: chat-page.md
      - The Messages API: messages.md
      - The Responses API: responses.md
      - Embeddings: embeddings.md
      - Coding agents: agents.md
      - The prefix cache: prefix-cache.md
      - Speculation: speculation.md
      - Clusters and Slurm: clusters.md
      - Surviving a lost host: recovery.md
      - GPUs: gpu.md
  - Fine-tuning:
      - A walk through: walkthrough.md
      - Training: training.md
      - Data: data.md
      - Checkpoints and adapters: checkpoints.md
      - DeepSpeed files: deepspeed.md
  - Reference:
      - Installing: install.md
      - Commands: commands.md
      - The C++ library: library.md
      - Formats and limits: formats.md
      - Performance: performance.md
  - Developing:
      - Architecture: architecture.md
      - Adding a family: families.md
