name: main
on:
  push:
    branches: [main]
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run

  # Runs are kept on the branch `history`. This job is in no concurrency group, since a group
  # cancels the runs that wait in it.
  history:
    runs-on: ubuntu-latest
    permissions:
      contents: write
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
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          git -C "$runs" add .
          git -C "$runs" commit -m "Add the run of $GITHUB_SHA"
          for _ in 1 2 3 4 5 6 7 8; do  # another commit's run may have got there first
            git push origin history && exit 0
            git -C "$runs" pull --rebase origin history
          done
          exit 1

  # Built from all the runs so far, so a waiting one may give way to a later one.
  site:
    needs: history
    concurrency: site
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          ref: history
          path: history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          pip install --constraint constraints.txt msgspec scipy pandas matplotlib jinja2
          python -m lpbench report history --out reports
      - uses: actions/upload-pages-artifact@v3
        with:
          path: reports
      - id: deploy
        uses: actions/deploy-pages@v4
