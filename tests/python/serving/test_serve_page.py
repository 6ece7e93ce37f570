"""The chat page in headless browsers, against the real server and a model that recites."""

import json
import re

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import served_models
from browsers import BROWSERS
from server import serve

STORY = "Smile 🙂 now.\n  Then sleep."
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp; <script>alert(1)</script>'
SCRIPTS = {
    "story": [STORY],
    "markup": [f"<think><i>Why?</i></think>{MARKUP}"],
    "code": ["Use ```this``` one:\n```html\n<p>\n  Hi\n```\n\nDone."],
    "thought": ["<think>\nTwo and two.\n</think>\n\nFour!"],
}
DESKTOP, PHONE = (1280, 800), (320, 640)
AT_END = "return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4"

RECORD = """
const [fetch, seen] = [window.fetch, (window.seen = { bodies: [], faults: [] })];
window.fetch = (path, options) => {
  if (options.body) seen.bodies.push(JSON.parse(options.body));
  return fetch(path, options);
};
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(kind, (event) => seen.faults.push(`${kind} ${event.message ?? event.reason}`));
}
"""


class Page:
    def __init__(self, browser, server, size=DESKTOP):
        self.browser = browser
        viewport = dict(zip(("width", "height"), size, strict=True))
        browser.browsing_context.set_viewport(browser.current_window_handle, viewport)
        browser.get(server.url)
        self.run(RECORD)
        self.wait_until(lambda: self.text("#model") != "Connecting…")

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.map((each) => each.textContent)", selector)

    def text(self, selector):
        """Of the last match."""
        return ["", *self.texts(selector)][-1]

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 120, 0.05).until(lambda _: condition())

    def press(self, *keys, holding=None):
        """Types wherever the focus is."""
        actions = ActionChains(self.browser)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def focused(self):
        return self.run("return document.activeElement.name || document.activeElement.id")

    def set(self, **settings):
        for name, value in settings.items():
            self.find(f"[name={name}]").send_keys(str(value))
        self.find("#message").click()

    def wait_for_end(self):
        self.wait_until(lambda: self.text("#send") == "Send")

    def ask(self, message):
        self.press(message, Keys.ENTER)
        self.wait_for_end()
        return self.text(".reply")

    def start_endless_reply(self):
        """The servers do not draft, or this would come faster than any real model's reply."""
        """With no script to follow, all tokens tie, and the greedy choice is never an EOS."""
        self.set(temperature=0)
        self.press("Go on", Keys.ENTER)
        self.wait_until(lambda: "!!" in self.text(".reply"))

    def requests(self):
        return self.run("return seen.bodies")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A message such as `(story)` picks its script."""
    folder = served_models.save_scripted(tmp_path_factory.mktemp("m"), SCRIPTS)
    template = folder / "chat_template.jinja"
    name = "messages[-1].content.split('(')[-1][:-1]"
    template.write_text(template.read_text().replace('cue or ""', f"'<' ~ {name} ~ '>'"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serve(model, split=[2, 1, 1], served_model_name="owner/<i>tiny", draft="off") as running:
        yield running


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    with BROWSERS[request.param]() as started:
        yield started


@pytest.fixture
def open_page(browser):
    yield lambda server, size=DESKTOP: Page(browser, server, size)
    faults = browser.execute_script("return seen.faults")
    browser.get("about:blank")
    assert faults == []


@pytest.fixture
def page(open_page, server):
    return open_page(server)


def cancelled(server):
    [count] = (value for name, value in server.metrics().items() if '"cancelled"' in name)
    return count


def test_a_chat_keeps_its_turns_until_a_new_one_begins(page):
    page.press("Hello")
    page.press(Keys.ENTER, holding=Keys.SHIFT)
    assert page.ask("(story)") == STORY
    assert page.ask("(thought)") == "Four!"
    assert page.requests()[-1]["messages"] == [
        {"role": "user", "content": "Hello\n(story)"},
        {"role": "assistant", "content": STORY},
        {"role": "user", "content": "(thought)"},
    ]
    page.find("#new-chat").click()
    page.ask("(story)")
    assert page.texts(".message") == ["(story)"]
    assert len(page.requests()[-1]["messages"]) == 1


def test_reasoning_is_folded_away_above_the_reply(page):
    assert page.ask("(thought)") == "Four!"
    assert not page.find(".reasoning p").is_displayed()
    page.find(".reasoning summary").send_keys(Keys.ENTER)
    assert page.find(".reasoning p").text == "Two and two."


def test_markup_from_the_user_the_model_and_the_server_stays_text(page):
    assert page.ask(MARKUP + "(markup)") == MARKUP
    assert page.text(".message") == MARKUP + "(markup)"
    assert page.text(".reasoning p") == "<i>Why?</i>"
    assert page.text("#model") == "<i>tiny"
    assert page.texts("#turns :is(p, pre) *, #model *, #job *") == []


def test_fenced_code_is_set_apart_and_sent_back_as_it_came(page):
    page.ask("(code)")
    assert page.texts(".reply p") == ["Use ```this``` one:", "Done."]
    assert page.texts(".reply pre") == ["<p>\n  Hi"]
    page.ask("(story)")
    assert [page.requests()[-1]["messages"][1]["content"]] == SCRIPTS["code"]


def test_nothing_comes_from_elsewhere_and_the_policy_forbids_it(page, server):
    loaded = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert f"{server.url}/chat.js" in loaded
    assert all(url.startswith(f"{server.url}/") for url in loaded)
    policy = server.request("GET", "/").getheader("Content-Security-Policy")
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert rules.pop("require-trusted-types-for") == "'script'"
    assert set(rules.values()) == {"'none'", "'self'"}


def test_settings_give_the_reply_that_the_api_gives(page, server):
    numbers = {"temperature": 0.5, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "seed": 7}
    numbers |= {"repetition_penalty": 1.5, "max_completion_tokens": 12}
    page.set(system="Be brief.", thinking="off", **numbers)
    reply = page.ask("Hi")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    asked = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}} | numbers
    assert page.requests() == [asked | {"stream": True, "stream_options": {"include_usage": True}}]
    assert reply == server.json("/v1/chat/completions", asked)["choices"][0]["message"]["content"]
    assert page.text(".figures").startswith("Reached the length limit · 12 tokens · ")


@pytest.mark.parametrize("way", ["escape", "button", "new chat"])
def test_a_reply_streams_until_it_is_stopped_and_then_the_server_stops_too(page, server, way):
    before = cancelled(server)
    page.start_endless_reply()
    page.wait_until(lambda: re.search(r" [\d.]+ tokens/s", page.text(".figures")))
    assert page.text("#send") == "Stop"
    if way == "escape":
        page.press(Keys.ESCAPE)
    else:
        page.find("#send" if way == "button" else "#new-chat").click()
    page.wait_for_end()
    server.wait_until(lambda: cancelled(server) == before + 1)
    assert page.text("#error") == ""
    assert page.text(".figures").startswith("Stopped") == (way != "new chat")

    kept = page.texts(".reply")
    assert page.ask("(story)") == STORY
    sent = page.requests()[-1]["messages"]
    assert [each["content"] for each in sent if each["role"] == "assistant"] == kept


def test_a_long_reply_is_followed_until_the_user_scrolls_up(open_page, server):
    page = open_page(server, (900, 240))
    page.start_endless_reply()
    scroller = page.find("#scroller")
    page.wait_until(lambda: scroller.get_property("scrollTop") > 50)
    page.run("arguments[0].scrollTop = 0", scroller)
    height = scroller.get_property("scrollHeight")
    page.wait_until(lambda: scroller.get_property("scrollHeight") > height + 20)
    assert scroller.get_property("scrollTop") == 0


def test_a_reply_that_comes_before_the_next_frame_is_followed(open_page, server):
    """The welcome is taller than the new turn, so the browser itself scrolls up as it goes."""
    page = open_page(server, (900, 240))
    page.wait_until(lambda: page.run(AT_END))
    page.press("(story)")
    page.run("composer.requestSubmit(); turns.lastChild.style.minHeight = '900px'")
    page.wait_for_end()
    page.wait_until(lambda: page.run(AT_END))


def test_a_reply_is_followed_while_the_user_types_several_lines(open_page, server):
    page = open_page(server, (900, 400))
    page.start_endless_reply()
    scroller = page.find("#scroller")
    page.wait_until(lambda: scroller.get_property("scrollTop") > 100)
    for _ in range(3):
        page.press(Keys.ENTER, holding=Keys.SHIFT)
        page.press("More")
    height = scroller.get_property("scrollHeight")
    page.wait_until(lambda: scroller.get_property("scrollTop") > height)


def test_a_reply_is_followed_after_its_reasoning_folds_away(open_page, server):
    page = open_page(server, (900, 240))
    assert page.ask("(thought)") == "Four!"
    page.run("document.querySelector('.reasoning p').style.height = '500px'")
    page.run("document.querySelector('.reasoning').open = true")
    page.wait_until(lambda: page.run(AT_END) and page.run("return scroller.scrollTop > 500"))
    page.run("""
        document.querySelector('.reasoning').open = false;
        // Measuring lays the page out between two frames, as a move of the mouse does.
        scroller.scrollHeight;
        turns.lastChild.style.minHeight = '400px';""")
    page.wait_until(lambda: page.run(AT_END))


def test_the_picture_shows_each_ranks_part(page, server):
    ranks = server.json("/ranks")["ranks"]
    drawn = page.run("""
        return [...document.querySelectorAll(".part")].map((part) => {
          const [own, bar] = [part, part.parentNode].map((each) => each.getBoundingClientRect());
          return [own.left, own.right].map((edge) => (edge - bar.left) / bar.width);
        }).flat()""")
    cuts = ("layers", "query_heads", "kv_heads", "mlp_rows", "vocabulary_rows")
    held = [edge / ranks[-1][cut][1] for rank in ranks for cut in cuts for edge in rank[cut]]
    assert drawn == pytest.approx(held, abs=0.01)
    assert page.find("td:nth-of-type(2) .bar").accessible_name == "0 to 1 of 4"


def test_tab_reaches_every_control_and_each_has_a_name(page):
    page.find("#new-chat").send_keys(Keys.NULL)
    reached = []
    for _ in range(13):
        reached.append(page.focused())
        assert page.browser.switch_to.active_element.accessible_name
        page.press(Keys.TAB)
    settings = page.run("return [...document.forms.settings].map((each) => each.name)")
    assert reached == ["new-chat", "scroller", "message", "send", *settings]


def test_a_phone_fits_long_words_and_shows_the_settings_on_demand(open_page, server):
    page = open_page(server, PHONE)
    fits = "return [...document.querySelectorAll('html, #scroller, aside')]"
    fits += ".every((each) => each.scrollWidth <= each.clientWidth)"
    page.ask("w" * 80 + "(markup)")
    assert page.run(fits)
    assert not page.find("#settings").is_displayed()

    page.find("#panel-toggle").send_keys(Keys.ENTER)
    assert page.run(fits)
    page.find("[name=temperature]").send_keys("3", Keys.ESCAPE)
    assert (page.find("#settings").is_displayed(), page.focused()) == (False, "message")
    # A bad setting sends nothing, and is shown.
    page.press("Hi", Keys.ENTER)
    assert (len(page.requests()), page.focused()) == (1, "temperature")


def test_the_key_is_asked_for_and_errors_lose_no_message(open_page, model):
    with serve(model, api_key="sésame", max_context=64, draft="off") as server:
        page = open_page(server)
        assert (page.focused(), page.find("#composer").is_displayed()) == ("key", False)
        page.press("wrong", Keys.ENTER)
        page.wait_until(lambda: "does not accept this key" in page.text("#error"))
        page.press("sésame", Keys.ENTER)
        page.wait_until(lambda: page.focused() == "message")
        assert (page.ask("(story)"), page.text("#error")) == (STORY, "")

        page.ask("long " * 13)
        assert "maximum context length is 64 tokens" in page.text("#error")
        assert page.find("#message").get_property("value") == "long " * 13
        assert page.texts(".message") == ["(story)"]


def test_a_server_that_dies_is_reported_and_found_again(open_page, model):
    with serve(model, served_model_name="first", draft="off") as server:
        page = open_page(server)
        page.start_endless_reply()
        server.process.kill()
        server.process.wait()
    page.wait_for_end()
    assert "connection to the server was lost" in page.text("#error")
    assert page.text(".figures").startswith("Broken off")
    page.ask("(story)")
    assert "cannot be reached" in page.text("#error")

    with serve(model, served_model_name="second", port=server.port):
        page.wait_until(lambda: page.text("#model") == "second")
        assert (page.ask(""), page.text("#error")) == (STORY, "")
