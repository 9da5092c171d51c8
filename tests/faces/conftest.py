"""Fixtures that several modules of this folder share."""

import pytest


@pytest.fixture(scope="module")
def shared_lab():
    from tests.support import panel  # it imports Playwright, which few of these modules need

    with panel.lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """JupyterLab in a browser, with the panel. It stays open for a whole module."""
    yield shared_lab
    shared_lab.finish()
