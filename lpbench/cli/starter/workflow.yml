name: lpbench
on: pull_request
permissions:
  contents: read  # the summary goes to the job's page, so a fork's read-only token is enough
jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      SUITE: lpbench.toml
      BASE: ${{ github.event.pull_request.base.sha }}
      LPBENCH_SOURCE: ${{ vars.LPBENCH_SOURCE }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the base commit must be here
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "${LPBENCH_SOURCE:?set this repository variable to the git+https URL of lpbench}"
          # Install whatever your variants import here too.
      - run: lpbench gate "$SUITE" --against "$BASE" --report lpbench-report
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: lpbench-report
          path: lpbench-report
