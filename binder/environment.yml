name: qworkbench
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.11  # the default wheel adds gigabytes of CUDA that Binder cannot use
  - ipykernel>=7.1  # Binder's own 7.0 cannot update widgets from a thread
  - jemalloc  # see start
  - pip
