name: lpbench
on: pull_request
permissions:
  contents: read  # the summary goes to the job's page, so a fork's read-only token is enough
jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      SUITE: lpbench.toml
      # Written out, because a fork's pull request is not given the repository's variables.
      LPBENCH_SOURCE: ""
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # GitHub checks out a merge, whose first parent is the base as it is now
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "${LPBENCH_SOURCE:?write the git+https URL of lpbench into this workflow}"
          # Install whatever your variants import here too.
      - run: lpbench gate "$SUITE" --against 'HEAD^1' --report lpbench-report
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: lpbench-report
          path: lpbench-report
