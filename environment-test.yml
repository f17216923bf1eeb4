# The tests' oracle and the benchmarks' peer. scripts/test.sh installs it.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - matplotlib-base=3.10
  - numpy=2
  - pytest=8
  - pytorch-cpu=2.14.1
  - pyyaml=6
  - safetensors=0.7
