"""Fixtures for the tests against real peers. Run them with the Python that `.ci/install-peers` installs."""

import peers
import pytest


@pytest.fixture(scope="session")
def pipe():
    """The binary: $PIPE, or a fresh build."""
    return peers.build_pipe()


@pytest.fixture(scope="session")
def small_model():
    """SmolLM2-135M-Instruct: a folder with `hf/`, `bf16.gguf` and `imatrix.gguf`."""
    return peers.fixture(peers.SMALL, peers.ROOT / "pipelines/text/calibration.txt", chunks=8)


@pytest.fixture
def run_recipe(pipe, tmp_path):
    """Runs a recipe's text in `tmp_path`, and returns the folder of its outputs."""

    def run(recipe, *arguments):
        (tmp_path / "recipe.toml").write_text(recipe)
        peers.run(pipe, "run", "recipe.toml", *arguments, cwd=tmp_path)
        return tmp_path / "dist"

    return run
