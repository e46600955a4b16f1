project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

filters: [links.lua]

website:
  navbar:
    background: primary
    search: true
    left:
      - text: Manual
        menu:
          - manual/command-line.md
          - manual/detect.md
          - manual/model-card.md
          - manual/datasets.md
          - manual/compare.md
          - manual/networks.md
          - manual/pytorch.md
          - manual/studies.md
          - manual/results.md
          - manual/method.md
          - manual/performance.md
          - manual/cluster.md
          - manual/contributing.md
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
