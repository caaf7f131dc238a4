name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    container:
      # tools/setup installs Debian 12's packages.
      image: debian:12
      # An init process reaps the ranks that tests kill. MPI and PyTorch need more than Docker's 64 MiB of /dev/shm.
      # The container is unprivileged, so the tests that create namespaces are skipped.
      options: --init --shm-size 2g
    steps:
      - name: Install the prerequisites of the checkout and of tools/setup
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates git openssh-client
          # The runner's user owns the workspace, and the container runs as root.
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v7
      # tools/setup installs GCC 16, CMake 4.4 and PyTorch with micromamba.
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: .ci/run
