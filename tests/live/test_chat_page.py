"""The example service's live runs, and its chat page in a real browser."""

import asyncio
import contextlib
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from async_rlhf.roles.model_role import ModelRole
from testkit import runs
from testkit.servers import listening

pytest.importorskip("fastapi")
SERVICE = Path(__file__).parents[2] / "scripts/examples/service.py"
TOKEN = "0123456789abcdef"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CHATS = {"rollout.batch_size": 2, "data.apply_chat_template": True, "data.max_len": 256}


@contextlib.asynccontextmanager
async def service(config, token=TOKEN):
    """Its one recipe runs inline, in the config's own folder."""
    make_app = runpy.run_path(str(SERVICE))["make_app"]
    cluster = make_app.__globals__["Cluster"]
    make_app.__globals__["Cluster"] = lambda: cluster("inline")
    folder = Path(config.ckpt.output_dir)
    app = make_app({folder.name: config}, folder.parent, token)
    async with app.router.lifespan_context(app):
        yield app


async def test_the_service_stops_with_a_checkpoint_and_outlasts_a_failure_of_training(configure, monkeypatch):
    config = configure(CHATS, folder="shop")

    @contextlib.asynccontextmanager
    async def started():
        async with service(config) as app:
            headers = {"authorization": f"Bearer {TOKEN}"}
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x", headers=headers) as c:
                await c.post("/runs", json={"recipe": "shop"})
                while (await c.get("/runs/shop")).json()["state"] == "starting":
                    await asyncio.sleep(0.02)
                yield c

    async def rate_two(http):
        for reward in (0, 1):
            reply = (await http.post("/runs/shop/chat", json={"messages": [{"role": "user", "content": "hi"}]})).json()
            answer = await http.post("/runs/shop/feedback", json={"id": reply["id"], "reward": reward})
            assert answer.json() == {"will_train": True}

    async with started() as http:
        await rate_two(http)
        await runs.eventually(Path(config.ckpt.output_dir, "metrics.jsonl").exists)
    assert (config.checkpoint_dir / "global_step1").is_dir()

    monkeypatch.setattr(ModelRole, "forward_backward", lambda *_: 1 / 0)
    async with started() as http:
        await rate_two(http)
        assert (await http.get("/runs/shop/metrics")).text == ""  # it ends when training does
        assert (await http.get("/runs/shop")).json() == {"state": "serving", "error": "ZeroDivisionError"}
        await rate_two(http)
        assert (await http.delete("/runs/shop")).json()["state"] == "failed"


@contextlib.asynccontextmanager
async def browsing():
    """A page of 320 px, and an address behind which `front.app` can be replaced."""
    playwright = pytest.importorskip("playwright.async_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    front = SimpleNamespace(app=None)

    async def forward(scope, receive, send):
        await front.app(scope, receive, send)

    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    async with listening(forward) as front.address, playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium, args=flags)
        playwright.expect.set_options(timeout=60_000)
        yield Visitor(await browser.new_page(viewport={"width": 320, "height": 480}), playwright.expect), front
        await browser.close()


class Visitor:
    def __init__(self, page, expect):
        self.page, self.expect = page, expect
        self.replies, self.field = page.locator("li.assistant"), page.get_by_label("Message")

    async def enter(self, label, text):
        await self.page.get_by_label(label).fill(text)
        await self.page.get_by_label(label).press("Enter")

    async def connect(self, token):
        await self.enter("Token", token)
        await self.expect(self.page.get_by_label("Token")).to_be_hidden()

    async def say(self, text):
        count = await self.replies.count()
        await self.enter("Message", text)
        await self.expect(self.replies).to_have_count(count + 1)

    async def rate(self, label):
        await (button := self.replies.last.get_by_role("button", name=label)).click()
        await self.expect(button).to_have_attribute("aria-pressed", "true")

    async def sees(self, words):
        await self.expect(status := self.page.get_by_role("status")).to_contain_text(words)
        await self.expect(status).to_be_in_viewport(ratio=1)


@pytest.mark.slow
async def test_thumbs_on_the_page_train_the_model_and_its_text_stays_text(configure):
    config = configure(CHATS, folder="shop")
    async with browsing() as (visitor, front), service(config) as front.app:
        page = visitor.page

        async def say_markup(route):
            await route.fulfill(json=await (await route.fetch()).json() | {"text": MARKUP})

        await page.goto(f"{front.address}/chat")
        await visitor.connect(TOKEN)
        await visitor.say("hello")
        await visitor.rate("Bad")
        await visitor.rate("Good")
        await visitor.say(MARKUP)
        await visitor.rate("Bad")
        await runs.eventually(Path(config.ckpt.output_dir, "metrics.jsonl").exists)

        await page.route("**/shop/chat", say_markup)
        await visitor.say("again")
        assert await visitor.replies.last.locator("p").inner_text() == MARKUP
        assert await page.locator("li img, li b").count() == 0 and await page.title() == "Chat"
    first, second = runs.lines(config, "samples")
    assert (first["reward"], second["reward"]) == (1, 0) and "hello" in second["prompt"]


@pytest.mark.slow
async def test_a_chat_on_a_small_screen_outlasts_waits_outages_a_new_token_and_its_own_length(configure, tmp_path):
    config = configure(CHATS, folder="a-recipe-with-a-rather-long-name")
    async with browsing() as (visitor, front):
        page, field, expect = visitor.page, visitor.field, visitor.expect
        async with service(config) as front.app:
            await page.goto(f"{front.address}/chat")
            for wrong in ("wrong", "ключ"):
                await page.reload()
                await visitor.enter("Token", wrong)
                await visitor.sees("does not accept this token")
            await visitor.connect(TOKEN)

            release = asyncio.Event()

            async def hold(route):
                await release.wait()
                await route.continue_()

            await page.route("**/runs/*/chat", hold)
            await visitor.enter("Message", "first")
            await visitor.sees("is writing")
            await page.keyboard.type("typed meanwhile\n")
            release.set()
            await expect(visitor.replies).to_have_count(1)
            await expect(field).to_have_value("typed meanwhile")
            for text in "abc":
                await visitor.say(text)
            await expect(visitor.replies.last).to_be_in_viewport(ratio=0.9)

        await page.route("**/runs", lambda route: route.abort())
        await visitor.enter("Message", "unheard")
        await visitor.sees("does not answer")
        await expect(field).to_have_value("unheard")
        await page.unroute("**/runs")

        async with service(config, token=TOKEN[::-1]) as front.app:
            await visitor.replies.last.get_by_role("button", name="Good").click()
            await visitor.sees("does not accept this token")
            await page.screenshot(path=tmp_path / "token.png")
            await visitor.connect(TOKEN[::-1])
            await visitor.rate("Good")  # before any message has started the run
            assert await visitor.replies.count() == 4

            await visitor.enter("Message", long := "word " * 35)
            await visitor.sees("This chat is full")
            await page.screenshot(path=tmp_path / "full.png")
            assert (await field.bounding_box())["width"] > 200
            assert await page.evaluate("document.documentElement.scrollWidth") <= 320
            await page.get_by_role("button", name="New chat").click()
            await expect(field).to_have_value(long)
            await field.press("Enter")
            await expect(visitor.replies).to_have_count(1)
