name: Contracts

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # handfast comes from the URL in pyproject.toml, or else from the copy in wheels/.
      - run: pip install . $(ls wheels/handfast-*.whl 2>/dev/null)
      # Compares with the branch that this is to be merged into, and with the other teams in handfast.json.
      - run: handfast check --against "git:origin/$GITHUB_BASE_REF" --format github
