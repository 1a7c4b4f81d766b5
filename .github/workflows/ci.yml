name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    container: python:3.11-bookworm  # Debian, since Ubuntu's chromium is only a snap
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
