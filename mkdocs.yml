# The manual as a site. `mkdocs serve` shows it, and scripts/check builds it with --strict.
site_name: sandbox-kernel
site_description: Run untrusted code in Jupyter.
site_dir: build/site

theme:
  name: material
  font: false # the default fonts would be loaded from another site
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

plugins: [search]

# The pages use only Markdown that GitHub renders too.
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the same anchors as GitHub's

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Contents: README.md
      - quickstart.md
      - concepts.md
  - How-to:
      - Notebooks:
          - how-to/kernels.md
          - how-to/panel.md
          - how-to/settings.md
          - how-to/untrusted-notebook.md
          - how-to/grading.md
      - Access:
          - how-to/files.md
          - how-to/network.md
          - how-to/secrets.md
      - Environments:
          - how-to/packages-and-git.md
          - how-to/other-environments.md
          - how-to/models-and-gpus.md
          - how-to/images.md
          - how-to/docker-desktop.md
          - how-to/regions.md
      - Saved state:
          - how-to/snapshots.md
          - how-to/volumes.md
      - Scripts and AI agents:
          - how-to/sandboxes.md
          - how-to/command-line.md
          - how-to/python.md
          - how-to/mcp.md
          - how-to/transfers.md
          - how-to/children.md
      - Servers in a sandbox:
          - how-to/previews.md
          - how-to/ssh.md
      - Upkeep:
          - how-to/monitoring.md
          - how-to/repairs.md
  - Administration:
      - admin/hub.md
      - admin/shared-gateway.md
      - admin/deploy.md
      - admin/sizing.md
      - admin/kubernetes.md
      - admin/containers.md
  - Reference:
      - Interfaces:
          - reference/operations.md
          - reference/cli.md
          - reference/sdk.md
          - reference/magics.md
          - reference/rest.md
          - reference/mcp.md
          - reference/mcp-server.md
          - reference/errors.md
      - Configuration:
          - reference/settings.md
          - reference/environment.md
          - reference/engines.md
          - reference/resource-limits.md
          - reference/caps.md
      - Files and outputs:
          - reference/guest.md
          - reference/protected-files.md
          - reference/file-operations.md
          - reference/workspace-sync.md
          - reference/outputs.md
      - Network:
          - reference/network.md
          - reference/presets.md
          - reference/credentials.md
          - reference/previews.md
          - reference/ports.md
      - Saved state:
          - reference/snapshots.md
          - reference/saved-variables.md
          - reference/images.md
      - Monitoring:
          - reference/events.md
          - reference/monitoring.md
      - Stability:
          - reference/compatibility.md
          - reference/formats.md
  - Explanation:
      - explanation/security.md
      - explanation/architecture.md
      - explanation/pool.md
      - explanation/performance.md
      - explanation/testing.md
