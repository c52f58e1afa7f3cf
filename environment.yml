# From this folder: conda env create -f environment.yml (or micromamba create -f environment.yml)
name: fleet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.15
  - git
  - pip
  # The libraries are declared once, in pyproject.toml, so pip installs them at their tested versions.
  - pip:
      - --constraint constraints.txt
      - --editable .
