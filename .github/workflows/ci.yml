name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    # Debian packages the browser that the report's test needs. Ubuntu has it only as a snap.
    container: python:3.11-bookworm
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: oldest
            versions: >-
              torch==2.6.0 lightning==2.4.0 pytorch-lightning==2.4.0
              mlflow==2.18.0 'sqlalchemy<2.1' hydra-core==1.3.2
            torchvision: torchvision==0.21.0
          - name: newest
            versions: torch
            torchvision: torchvision
    env:
      VERSIONS: ${{ matrix.versions }}
      TORCHVISION: ${{ matrix.torchvision }}
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
