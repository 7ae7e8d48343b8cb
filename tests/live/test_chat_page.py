"""The example service's chat page, in a real browser."""

import runpy
import shutil
from pathlib import Path

import pytest

from tests import runs
from tests.serving.support import listening

playwright = pytest.importorskip("playwright.async_api")
SERVICE = Path(__file__).parents[2] / "scripts/examples/service.py"
TOKEN = "0123456789abcdef"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.mark.slow
async def test_thumbs_on_the_page_train_the_model_and_its_text_stays_text(configure, ray_address, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    changes = {"rollout.batch_size": 2, "data.apply_chat_template": True, "data.max_len": 256}
    config = configure(changes, folder="service/shop")
    app = runpy.run_path(str(SERVICE))["make_app"]({"shop": config}, tmp_path / "service", TOKEN)
    async with app.router.lifespan_context(app), listening(app) as address, playwright.async_playwright() as driver:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await driver.chromium.launch(executable_path=chromium, args=flags)
        page, expect = await browser.new_page(viewport={"width": 360, "height": 640}), playwright.expect
        replies = page.locator("li.assistant")

        async def enter(label, text):
            await page.get_by_label(label).fill(text)
            await page.get_by_label(label).press("Enter")

        async def say(text):
            count = await replies.count()
            await enter("Message", text)
            await expect(replies).to_have_count(count + 1, timeout=120_000)

        async def rate(label):
            await (button := replies.last.get_by_role("button", name=label)).click()
            await expect(button).to_have_attribute("aria-pressed", "true")

        async def say_markup(route):
            await route.fulfill(json=await (await route.fetch()).json() | {"text": MARKUP})

        await page.goto(f"{address}/chat")
        await enter("Token", "wrong")
        await expect(page.get_by_role("status")).to_contain_text("Bearer TOKEN")
        await enter("Token", TOKEN)
        await say("hello")
        await rate("Bad")
        await rate("Good")
        await say(MARKUP)
        await rate("Bad")
        await runs.eventually(Path(config.ckpt.output_dir, "metrics.jsonl").exists)

        await page.route("**/shop/chat", say_markup)
        await say("again")
        assert await replies.last.locator("p").inner_text() == MARKUP
        assert await page.locator("li img, li b").count() == 0 and await page.title() == "Chat"
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        await page.screenshot(path=tmp_path / "page.png")
        await browser.close()
    first, second = runs.lines(config, "samples")
    assert (first["reward"], second["reward"]) == (1, 0) and "hello" in second["prompt"]
