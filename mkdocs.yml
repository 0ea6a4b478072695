site_name: ratesim
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
not_in_nav: gallery/* # its overview lists them all
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.superfences: {relaxed_headers: true}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api] # the package as it is installed, which `make docs` puts together
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 2
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Home: README.md
  - Basics:
      - tutorial.md
      - equations.md
      - synapses.md
      - recordings.md
  - Coming from:
      - Brian: brian.md
      - ANNarchy: annarchy.md
      - torch or JAX: torch-and-jax.md
  - Tasks:
      - inputs.md
      - connectivity.md
      - simulator.md
      - inspecting.md
      - training.md
      - gpu.md
      - long-runs.md
      - sweeps.md
      - formats.md
  - Analyses:
      - analyses.md
      - dynamics.md
      - association-fields.md
  - Models:
      - Gallery:
          - Overview: gallery/README.md
          - gallery/wilson-cowan.md
          - gallery/inhibition-stabilized.md
          - gallery/supralinear.md
          - gallery/interneurons.md
          - gallery/optogenetics.md
          - gallery/jansen-rit.md
          - gallery/chaos.md
          - gallery/ring.md
          - gallery/travelling-bump.md
          - gallery/low-rank.md
          - gallery/convolutional-prednet.md
          - gallery/oja.md
          - gallery/inhibitory-plasticity.md
          - gallery/reward.md
          - gallery/connectome.md
          - gallery/whole-brain.md
          - gallery/reaction-times.md
          - gallery/pendulum.md
          - gallery/decision.md
          - gallery/context.md
      - emergent-pc.md
      - sdpc.md
  - Reference:
      - installing.md
      - performance.md
      - api.md
      - architecture.md
