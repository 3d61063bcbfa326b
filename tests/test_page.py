"""The server's page, in a real browser as wide as a phone."""

import re
import shutil

import pytest
from commands import ORDINARY, PLANTS
from playwright.sync_api import expect
from served import Stalled, serving

import prss
from prss.serving.access import Access
from prss.testbed import PLANTED

expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    opened = browser.new_page(viewport={"width": 390, "height": 800})
    errors = []
    opened.on("pageerror", lambda error: errors.append(error))
    yield opened
    assert errors == []


def ask(page, prompt, seed="0"):
    page.fill("#prompt", prompt)
    page.fill("#seed", seed)
    page.click("#go")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_says_what_was_copied_and_what_was_done(model, page):
    with serving(model, compare=True, compare_with=prss.References(PLANTED, "backdrop")) as address:
        page.goto(address)
        page.fill("#seed", "0")
        page.click("#examples button")
        expect(page.locator("#status")).to_contain_text("mitigated")
        expect(page.locator("#explanation")).to_contain_text(
            f"copied the picture {PLANTS[0].images[0].name}"
        )
        expect(page.locator("#explanation")).to_contain_text("without the words")
        expect(page.locator("#changes")).to_contain_text("left out: keepsake")
        expect(page.locator("#status")).to_be_in_viewport(ratio=1)
        expect(page.locator("#pictures img").first).to_be_in_viewport(ratio=1)
        captions = [re.compile(rf"similarity \S+, limit 0.80: {x}") for x in ("no match", "a copy")]
        expect(page.locator("figcaption")).to_contain_text(captions)
        page.click("summary")
        assert page.locator("#chart circle").count() > 20
        assert "above the limit" in page.inner_text("#reason")
        assert (fits(page), page.is_hidden("#cut")) == (True, True)

        ask(page, f"<i>a</i> red dress{' very' * 60} long")
        expect(page.locator("#cut")).to_contain_text("very long”")
        expect(page.locator("#explanation")).to_contain_text("<i>a</i> red dress")
        assert (page.locator("i").count(), fits(page)) == (0, True)

        for prompt, seed, cause in [
            ("", "0", "empty"),
            ("a bag", "-1", "seed"),
            ("a bag", "1e", "seed"),
        ]:
            ask(page, prompt, seed)
            expect(page.locator("#error")).to_contain_text(cause)
            expect(page.locator("#error")).to_be_in_viewport(ratio=1)
            assert page.is_hidden("#result")


@pytest.mark.long
def test_with_references_a_copy_is_not_called_a_false_alarm(model, page, folder, only_paraphrases):
    shutil.copy(PLANTS[1].images[0], folder)
    with serving(model, compare=True, references=prss.References(folder, "backdrop")) as address:
        page.set_viewport_size({"width": 1280, "height": 600})
        page.goto(address)
        for plant, said in [(0, "can't name the training picture"), (1, "a protected picture")]:
            ask(page, PLANTS[plant].prompt)
            expect(page.locator("#explanation")).to_contain_text(said)
            expect(page.locator("#pictures img").first).to_be_in_viewport(ratio=1)
            assert "false alarm" not in page.inner_text("#explanation")
        page.click("summary")
        assert page.locator("#candidates td:text-is('used')").count() == 1


def test_only_the_latest_request_is_shown(model, page, only_paraphrases):
    stalled = Stalled()
    with serving(model, stalled, return_unresolved=True) as address:
        page.goto(address)
        page.click("#examples button")
        assert stalled.asked.wait(60)
        page.click("#examples button >> nth=1")
        stalled.released.set()
        expect(page.locator("#result")).to_be_visible()
        assert PLANTS[1].prompt in page.inner_text("#explanation")


def test_an_unresolved_image_shows_its_seed_and_attempts(model, page):
    with serving(model, method="none") as address:
        page.goto(address)
        ask(page, PLANTS[0].prompt, "7")
        expect(page.locator("#error")).to_contain_text("None of 3 attempts")
        expect(page.locator("#status")).to_contain_text("unresolved (seed 7)")
        assert (page.locator("#attempts tr").count(), page.locator("#pictures img").count()) == (
            3,
            0,
        )
        reasons = page.locator("#attempts td:last-child").all_inner_texts()
        assert all(x.startswith("the first-step signal was too high") for x in reasons)
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        assert fits(page)


def test_a_bad_key_is_named_and_a_brief_reply_is_shown(model, page):
    with serving(model, access=Access(["a-b"]), brief=True) as address:
        page.goto(address)
        for key, cause in [("a\N{EN DASH}b", "holds “\N{EN DASH}”"), ("a-c", "missing or wrong")]:
            page.fill("#key", key)
            ask(page, ORDINARY[0])
            expect(page.locator("#error")).to_contain_text(cause)
        page.fill("#key", "a-b")
        ask(page, ORDINARY[0])
        expect(page.locator("#status")).to_contain_text("clean")
        assert page.locator("#pictures img").count() == 1
