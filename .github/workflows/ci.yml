name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  checks:
    name: ${{ matrix.targets }}
    strategy:
      fail-fast: false
      matrix:
        # Apart, since the environments of all of them would not fit on a runner's disk.
        targets:
          - lint demo test test-gpusim
          - test-slow test-cluster test-nfs
          - test-integrations test-integrations-gpusim
          - test-install
    runs-on: ubuntu-latest
    timeout-minutes: 120
    # The NFS rig boots Debian's user-mode kernel. Other tests mount a loop device, make namespaces and a memory
    # cgroup, and become another user, for which they must be root and see the runner's devices and cgroups.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --cgroupns=host --volume /dev:/dev
    env:
      # The weekly run has no pins, and so shows what the newest releases break. It also runs every case.
      CONSTRAINTS: ${{ github.event_name == 'schedule' && '/dev/null' || 'constraints.txt' }}
      EXHAUSTIVE: ${{ github.event_name == 'schedule' && '1' || '' }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2 # It installs MinIO and the newest Python for the tests.
        with:
          init-shell: none
          post-cleanup: none
      - run: |
          apt-get update
          apt-get install --yes --no-install-recommends e2fsprogs
          git config --global --add safe.directory '*'
      - name: .ci/run
        run: |
          # Only the root cgroup may both hold processes and have a child with a memory limit.
          echo $$ > /sys/fs/cgroup/cgroup.procs
          bash .ci/run ${{ matrix.targets }}
