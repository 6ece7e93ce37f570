"""Drives the chat page as a person would."""

import json

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import served_models

STORY = "Smile 🙂 now.\nThen sleep."
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> <script>alert(1)</script>'
CODE = "if (tide) {\n\t" + " || ".join(f"wave{n}" for n in range(9)) + ";\n}"
GUIDE = f"""Use **these**:

- oars
- `rope`

| Port | Hour |
| --- | --: |
| Vell | 6 |

```js
{CODE}
```"""
SCRIPTS = {
    "story": [STORY],
    "markup": [f"<think><i>Why?</i></think>{MARKUP}"],
    "guide": [GUIDE],
    "thought": ["<think>\nTwo and two.\n</think>\n\nFour!"],
}
DESKTOP, PHONE = (1280, 800), (320, 640)
AT_END = "return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4"

# With `seen.isFed` set, a reply is what the test passes to `seen.feed`.
RECORD = """
const [fetch, seen] = [window.fetch, (window.seen = { bodies: [], faults: [] })];
window.fetch = async (path, options) => {
  if (options.body) seen.bodies.push(JSON.parse(options.body));
  if (!options.body || !seen.isFed) return fetch(path, options);
  const stream = new ReadableStream({ start: (source) => {
    seen.feed = (data) => source.enqueue(`data: ${data}\\n\\n`);
    options.signal.onabort = () => source.error();
  } });
  return new Response(stream.pipeThrough(new TextEncoderStream()));
};
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(kind, (event) => seen.faults.push(`${kind} ${event.message ?? event.reason}`));
}
"""

FORGET = """
localStorage.clear();
sessionStorage.clear();
return new Promise((done) => { indexedDB.deleteDatabase("shardlm").onsuccess = () => done(); });
"""


def save_reciter(folder):
    """A message such as `(story)` picks its script. After any other all tokens tie, and the greedy
    reply is exclamation marks without end."""
    served_models.save_scripted(folder, SCRIPTS)
    template = folder / "chat_template.jinja"
    name = "messages[-1].content.split('(')[-1][:-1]"
    template.write_text(template.read_text().replace('cue or ""', f"'<' ~ {name} ~ '>'"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    return folder


class Page:
    def __init__(self, browser, server, size=DESKTOP, *, is_first_visit=True):
        self.browser = browser
        viewport = dict(zip(("width", "height"), size, strict=True))
        browser.browsing_context.set_viewport(browser.current_window_handle, viewport)
        if is_first_visit:
            browser.get(f"{server.url}/icon.svg")
            self.run(FORGET)
        browser.get(server.url)
        self._watch()

    def _watch(self):
        self.run(RECORD)
        self.wait_until(lambda: self.text("#model") != "Connecting…")

    def reload(self):
        assert self.run("return seen.faults") == []
        self.browser.refresh()
        self._watch()

    def run(self, script, *arguments):
        return self.browser.execute_script(f"return (async () => {{ {script}\n}})()", *arguments)

    def find(self, selector):
        """The last match."""
        return self.browser.find_elements(By.CSS_SELECTOR, selector)[-1]

    def click(self, selector):
        # Apart from any other click, as two in a row would be a double one.
        self.find(selector).send_keys(Keys.ENTER)

    def texts(self, selector):
        found = "[...document.querySelectorAll(arguments[0])]"
        text = "each.matches('.reply') ? each.innerText : each.textContent"
        return self.run(f"return {found}.map((each) => {text})", selector)

    def text(self, selector):
        """Of the last match."""
        return ["", *self.texts(selector)][-1]

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 120, 0.02).until(lambda _: condition())

    def wait_for_texts(self, selector, texts):
        self.wait_until(lambda: self.texts(selector) == texts)

    def press(self, *keys, holding=None):
        """Types wherever the focus is."""
        actions = ActionChains(self.browser)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def focused(self):
        names = "name || focus.id || focus.ariaLabel || focus.textContent"
        return self.run(f"const focus = document.activeElement; return focus.{names}")

    def set(self, **settings):
        for name, value in settings.items():
            self.find(f"[name={name}]").send_keys(str(value))
        self.find("#message").click()

    def draft(self):
        return self.find("#message").get_property("value")

    def wait_for_end(self):
        self.wait_until(lambda: self.text("#send") == "Send")

    def ask(self, message):
        self.press(message, Keys.ENTER)
        self.wait_for_end()
        return self.text(".reply")

    def start_endless_reply(self):
        """The servers do not draft, or this would come faster than any real model's reply."""
        self.run("settings.temperature.value = 0")
        self.press("Go on", Keys.ENTER)
        self.wait_until(lambda: "!!" in self.text(".reply"))

    def start_fed_reply(self):
        self.run("seen.isFed = true; seen.feed = undefined")
        self.press("Go on", Keys.ENTER)
        self.wait_until(lambda: self.run("return Boolean(seen.feed)"))

    def feed(self, *pieces, field="content", ends=False):
        events = [{"choices": [{"delta": {field: piece}}]} for piece in pieces]
        if ends:
            events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        data = [*map(json.dumps, events), *["[DONE]"] * ends]
        self.run("for (const data of arguments[0]) seen.feed(data)", data)
        if ends:
            self.wait_for_end()

    def requests(self):
        return self.run("return seen.bodies")

    def last_sent(self):
        return [each["content"] for each in self.requests()[-1]["messages"]]
