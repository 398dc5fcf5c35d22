name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for SGLang's CUDA packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install SIMDe, which stands in for instruction sets
        run: sudo apt-get update -qq && sudo apt-get install -y -qq libsimde-dev
      - name: Install the coding agents
        run: |
          conda install --yes --quiet --override-channels --channel conda-forge --prefix "$CONDA" micromamba
          PATH=$PATH:$CONDA/bin scripts/agents
      - run: scripts/test -m slow --only-expected-skips
