# For a repository of recipes: copy it to .github/workflows/. It checks the recipe on each push,
# and on a tag rebuilds the release from its committed lock.
name: models
on: [push, pull_request]

permissions:
  contents: read

jobs:
  models:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install the version of pipe that made the lock
        run: cargo install quantpipe --locked --version "$(jq -r .pipe dist/release.lock)"
      - name: Check the recipe (list any others after it)
        run: pipe check release.toml
      - name: Rebuild the release, and compare it with the lock
        if: github.ref_type == 'tag'
        run: pipe run release.toml --locked
      - if: github.ref_type == 'tag'
        uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist
