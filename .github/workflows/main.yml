name: main
on:
  push:
    branches: [main]
permissions:
  contents: read
concurrency: history
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run

  # Runs are kept on the branch `history`, and the site is built from all of them.
  history:
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch==2.13.0 && pip install --constraint constraints.txt .
      - name: Measure, and keep the run
        run: |
          runs="$RUNNER_TEMP/history"
          if git fetch origin history:history; then
            git worktree add "$runs" history
          else
            git worktree add --orphan -b history "$runs"
          fi
          lpbench run suites/quick.toml --out "$runs/$GITHUB_SHA.json" || [ $? = 1 ]
          git -C "$runs" add .
          git -C "$runs" -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit -m "Add the run of $GITHUB_SHA"
          git push origin history
          lpbench report "$runs" --out reports
      - uses: actions/upload-pages-artifact@v3
        with:
          path: reports
      - id: deploy
        uses: actions/deploy-pages@v4
