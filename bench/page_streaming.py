"""Times the chat page's frames in Chromium while a real model streams tables and code into it.

Start `shardlm serve` first. The prompt is a pattern that a greedy model keeps repeating.
"""

import argparse
import shutil
import statistics
import time

from selenium import webdriver

PART = """## Part {0}

| Port | Hour | Ferry |
| --- | --: | --- |
| Vell | {0} | **yes** |
| Harn | 12 | *no* |

```python
def tide_{0}(hour):
    return hour % 12 == {0}
```

"""
PROMPT = "Write parts 1 to 200 of this manual in full, each like these:\n\n"

# Leaves the milliseconds between frames in `gaps`.
STREAM = """
const [prompt, tokens, endToken] = arguments;
const fetch = window.fetch;
window.fetch = (path, options) => {
  const endless = { ...JSON.parse(options.body ?? "{}"), logit_bias: { [endToken]: -100 } };
  return fetch(path, { ...options, body: options.body && JSON.stringify(endless) });
};
settings.temperature.value = 0;
settings.max_completion_tokens.value = tokens;
message.value = prompt;
send.click();
const times = [];
requestAnimationFrame(function note(time) {
  times.push(time);
  if (send.textContent === "Stop") return requestAnimationFrame(note);
  window.gaps = times.slice(1).map((each, index) => each - times[index]);
});
"""


def start_chromium() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    for flag in ("headless", "no-sandbox", "no-proxy-server", "window-size=1280,900"):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=5000)
    parser.add_argument("--end-token", type=int, default=2, help="to forbid; SmolLM2's by default")
    parser.add_argument("--slowdown", type=int, default=1, help="of the page's thread, as a phone")
    arguments = parser.parse_args()

    with start_chromium() as browser:
        browser.get(arguments.url)
        browser.execute_cdp_cmd("Emulation.setCPUThrottlingRate", {"rate": arguments.slowdown})
        prompt = PROMPT + "".join(map(PART.format, (1, 2, 3)))
        browser.execute_script(STREAM, prompt, arguments.tokens, arguments.end_token)
        while not (gaps_ms := browser.execute_script("return window.gaps")):
            time.sleep(5)
        tables, blocks = (
            len(browser.find_elements("css selector", f".reply {tag}")) for tag in ("table", "pre")
        )
        print(f"{tables} tables, {blocks} blocks of code.", end=" ")
        print(browser.find_element("css selector", ".figures").text)

    tenth = len(gaps_ms) // 10
    for name, gaps in {"all": gaps_ms, "the last tenth": gaps_ms[-tenth:]}.items():
        print(
            f"Between frames, {name}: median {statistics.median(gaps):.0f} ms, "
            f"99th percentile {statistics.quantiles(gaps, n=100)[-1]:.0f}, most {max(gaps):.0f}"
        )


if __name__ == "__main__":
    main()
