import copy
import gc
import hashlib
import os
import shutil
from dataclasses import replace
from itertools import groupby
from unittest.mock import patch

import pytest
import tiny
from hypothesis import settings

import prss.testbed
from prss.copies.aligned import Aligned
from prss.copies.descriptors import PRESETS
from prss.hosts.diffusers.families import FAMILIES
from prss.methods import METHODS, SIGNALS
from prss.workflows.model import Model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for _, cases in groupby(items, lambda item: item.function):
        for number, item in enumerate(cases):
            if number % 8 and item.get_closest_marker("sampled"):
                item.add_marker("slow")


def pytest_collection_finish():
    """The collector would walk all of torch and diffusers, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PRSS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture(autouse=True)
def private_registries():
    """What a test registers is gone after it."""
    with patch.dict(METHODS), patch.dict(SIGNALS), patch.dict(FAMILIES):
        yield


@pytest.fixture
def pipe():
    """Tiny, with random weights."""
    return tiny.sd()


@pytest.fixture(scope="session")
def testbed():
    return prss.testbed.load_pipeline()


@pytest.fixture(scope="module")
def model():
    """The testbed, as the commands have it."""
    return Model("testbed")


@pytest.fixture
def folder(tmp_path):
    """For references."""
    (made := tmp_path / "taken down").mkdir()
    return made


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than a small sweep."""
    monkeypatch.setattr("prss.workflows.evaluate.report._figures", lambda *_: [])


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("the page tests need Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(autouse=True)
def small_judges(monkeypatch):
    """SigLIP is 800 MB, and has a slow test of its own. Tiny models' likeness needs few pixels."""
    monkeypatch.setitem(PRESETS, "dinov2", replace(PRESETS["dinov2"], short_edge=64, crop=56))
    monkeypatch.setattr("prss.workflows.audit.following.SIGLIP", "testbed")


@pytest.fixture(scope="session", autouse=True)
def shared_patches():
    """Many tests show the judge the same photographs, and its network never changes."""
    look, seen = Aligned.look, {}

    def remembered(self, pixels):
        key = self.weights, pixels.shape, hashlib.sha256(pixels.contiguous().numpy()).digest()
        if key not in seen:
            seen[key] = look(self, pixels)
        return list(seen[key])

    with patch.object(Aligned, "look", remembered):
        yield


@pytest.fixture
def only_paraphrases(monkeypatch):
    """The default guard would otherwise seldom come to its language model."""
    for remedy in ("dropped_words", "damped_prompts"):
        monkeypatch.setattr(f"prss.remedies.ladder.{remedy}", lambda *_: iter(()))


@pytest.fixture
def whole_pipe():
    """The parity pipeline, whose UNet has the blocks of a real checkpoint."""
    return copy.deepcopy(tiny.parity())
