"""The gateway's web page, in headless Chromium."""

import random
import re

import pytest
from browser import CHROMIUM, Browser
from gateway import Gateway
from gpus import placed, start_emulated
from harness import ONE_CORE, load_case, wait_until
from markdown_cases import CASES, HOSTILE, PIECES

pytestmark = [pytest.mark.plain_only, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]

MARKUP = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> [a](javascript:window.ran=1)'
RENDER = """
const { showMarkdown } = await import("./markdown.js");
const render = (...texts) => {
    const node = document.createElement("div");
    for (const text of texts) showMarkdown(node, text);
    return node;
};
"""
TAGS = """p br em strong del code pre a h3 h4 h5 h6 hr blockquote ul ol li div table thead tbody tr th td span figure
figcaption button svg use math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup mtable mtr mtd"""


@pytest.fixture(scope="module")
def browser():
    started = Browser()
    yield started
    started.close()


@pytest.fixture
def page(browser, scripted, gateway):
    browser.call("Storage.clearDataForOrigin", origin=gateway.url, storageTypes="local_storage")
    browser.requests.clear()
    browser.resize(1280, 800)
    browser.open(gateway.url)
    yield browser
    browser.open("about:blank")
    assert not browser.faults
    assert all(url.startswith(("http://127.0.0.1:", "about:blank")) for url in browser.requests)


def send(page, text):
    page.type("#input", text)
    page.press("Enter")


def ask(page, text):
    before = page.js("$$('.answer footer').length")
    send(page, text)
    page.wait("$$('.answer > footer').length > before", before=before)
    return page.text(".content")


def test_a_conversation_that_outlasts_a_reload(page, scripted):
    scripted.say("<think>Let me see</think>It is **Paris**.")
    assert ask(page, "Where?") == "It is Paris."
    assert page.text(".content strong") == "Paris" and "tokens/s" in page.text(".rates")
    assert "Let me see" not in page.text(".answer")
    page.click(".reasoning summary")
    page.wait("$('.answer').innerText.includes('Let me see')")

    page.open()
    assert ask(page, "Why?") == "OK"
    assert re.search(r"(?s)Where\?.*It is \*\*Paris\*\*\..*Why\?", scripted.prompts[-1])
    scripted.say("Because")
    page.click(".answer [title=Retry]")
    page.wait("$$('.content').at(-1).innerText === 'Because' && $('.versions')")
    page.click("[title='Previous version']")
    assert page.text(".content") == "OK"
    page.click("#new-chat")
    page.wait("!$('.answer') && $('#chats').innerText.includes('Where?')")


def test_markup_stays_text(page, scripted):
    scripted.say(f"<think>{MARKUP}</think>{MARKUP}\n\n```{MARKUP}\n{MARKUP}\n```")
    assert ask(page, MARKUP).startswith(MARKUP)
    page.click(".reasoning summary")
    page.wait("$('.reasoning .markdown').innerText === markup", markup=MARKUP)
    assert page.text(".bubble") == page.text("pre") == MARKUP
    assert page.js("[window.ran ?? 0, $$('#thread script, #thread img, #thread a, #chats img').length]") == [0, 0]


def test_stopping_and_failing(page, scripted):
    cancelled = scripted.cancelled
    scripted.say("Once upon", hold=True)
    send(page, "Story")
    page.wait("$('.content')?.innerText === 'Once upon'")
    page.click("#stop")
    wait_until(lambda: scripted.cancelled > cancelled)
    page.wait("$('.note')?.innerText === 'Stopped.'")
    ask(page, "long " * 7000)
    assert "32768" in page.text(".answer .error")


def test_settings_reach_the_daemon(page, scripted):
    page.click("#open-settings")
    page.type("[name=system]", "Be brief")
    page.type("[name=temperature]", "0.25")
    page.click("#settings-form .primary")
    ask(page, "Hello")
    assert "system\nBe brief" in scripted.prompts[-1] and scripted.requests[-1].sampling.temperature == 0.25


def test_the_thinking_budget_closes_the_reasoning(page, scripted):
    page.click("#open-settings")
    page.type("[name=thinking_budget_tokens]", "4")
    page.click("#settings-form .primary")
    scripted.say("<think>abcdefgh", hold=True), scripted.say("Done")
    assert ask(page, "Hello") == "Done"
    assert scripted.prompts[-1].endswith("<think>abc</think>")


def test_the_key_is_asked_for(page, scripted):
    with Gateway(scripted.endpoint, env={"KMOE_API_KEY": "open-sesame"}) as guarded:
        page.open(guarded.url)
        for key, then in ("wrong", "!$('#key-refused').hidden"), ("open-sesame", "$('#model').innerText == 'scripted'"):
            page.wait("$('#key-dialog').open")
            page.type("#key", key)
            page.press("Enter")
            page.wait(then)
        assert ask(page, "Hello") == "OK"


def test_the_live_view_and_a_phones_width(page, start_daemon):
    daemon = start_daemon(load_case("deepseek-v3").model, *ONE_CORE)
    daemon.client.logits(list(range(40)))
    with Gateway(daemon.endpoint) as gateway:
        page.resize(360, 740, phone=True)
        page.open(gateway.url)
        page.click("#live-tab")
        page.wait("!$('#heat-figure').hidden && $('#kernels').innerText.includes('1 thread')")
        assert "Weights" in page.text("#placement") and "experts a token" in page.text("#summary")
        assert page.js("[document.documentElement.scrollWidth, $('#live').scrollWidth]") == [360, 360]


def test_the_live_view_shows_the_expert_caches_hits(page, start_daemon, tmp_path):
    case = load_case("qwen3-moe")
    daemon = start_emulated(start_daemon, tmp_path, case.model, *placed(case.model, 1, 0.5))
    daemon.client.generate(case.tokens[:1], max_tokens=3, ignore_eos=True)
    cache = daemon.client.status().expert_cache
    with Gateway(daemon.endpoint) as gateway:
        page.open(gateway.url)
        page.click("#live-tab")
        page.wait("$('#placement').innerText.includes('Hit rate')")
        shown = re.search(r"Expert cache in VRAM\s*(\d+) of.*Hit rate\s*([\d.]+)", page.text("#placement"), re.DOTALL)
        assert int(shown[1]) == cache.experts
        assert float(shown[2]) == pytest.approx(100 * cache.hits / (cache.hits + cache.misses), abs=0.5)


def test_wide_replies_fit_a_phone(page, scripted):
    scripted.say("w" * 200 + "\n\n```\n" + "c" * 200 + "\n```\n" + "|head" * 30 + "\n" + "|-" * 30)
    ask(page, "q" * 200)
    page.resize(360, 740, phone=True)
    page.wait("document.documentElement.scrollWidth === 360 && $('#scroller').scrollWidth <= 360")


def test_markdown(page):
    made = page.js(
        RENDER
        + """texts.map((text) => {
            const node = render(text);
            for (const figure of node.querySelectorAll("figure")) figure.replaceWith(figure.querySelector("pre"));
            return node.innerHTML.replace(/ (dir|title|target|rel)="[^"]*"/g, "");
        })""",
        texts=list(CASES),
    )
    assert dict(zip(CASES, made, strict=True)) == CASES


def test_random_markdown_makes_only_known_nodes_however_it_streams(page):
    rng = random.Random(1)
    faults = page.js(
        RENDER
        + """cases.filter((pieces) => {
            const whole = render(pieces.join("")), nodes = [...whole.querySelectorAll("*")];
            return !whole.isEqualNode(render(...pieces.map((_, i) => pieces.slice(0, i + 1).join("")))) ||
                nodes.some((node) => !tags.includes(node.localName)) ||
                nodes.some((node) => node.getAttributeNames().some((name) => /^(on|src|style)/.test(name))) ||
                nodes.some((node) => node.localName === "a" && !/^(https?|mailto):/.test(node.getAttribute("href")));
        })""",
        cases=[rng.choices(PIECES, k=25) for _ in range(300)],
        tags=TAGS.split(),
    )
    assert faults == []


def test_long_runs_of_marks_are_shown(page):
    texts = [start + middle * (50_000 // len(middle)) + end for start, middle, end in HOSTILE]
    assert all(page.js(RENDER + "texts.map((text) => render(text).childElementCount)", texts=texts))
