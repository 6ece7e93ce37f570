"""The chat page's message box, settings and panels, and what it says when things go wrong."""

import re
import signal

import peft
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from chat_page import PHONE, STORY
from peft_versions import load_base, save_tuned
from server import serve

FORGET = "Forget the oldest turns and go on"


def cancelled(server):
    [count] = (value for name, value in server.metrics().items() if '"cancelled"' in name)
    return count


def test_nothing_comes_from_elsewhere_and_the_policy_forbids_it(page, server):
    loaded = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert f"{server.url}/markdown-it.js" in loaded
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
    page.ask("Hi")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    asked = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}} | numbers
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
    assert page.requests() == [asked | streamed]
    assert page.text(".figures").startswith("Reached the length limit · 12 tokens · ")
    page.ask("(story)")
    reply = server.json("/v1/chat/completions", asked)["choices"][0]["message"]["content"]
    assert page.last_sent()[2] == reply


def test_a_decimal_comma_is_read_and_any_other_doubt_gets_a_message(page):
    page.set(temperature="0,2", top_p=" ,5 ", max_completion_tokens="1,000")
    page.press("(story)", Keys.ENTER)
    assert (page.requests(), page.focused()) == ([], "max_completion_tokens")
    assert page.find("#max_completion_tokens-fault").text.startswith("Enter a whole number")
    page.find("[name=max_completion_tokens]").clear()
    page.set(max_completion_tokens=1000, min_p="0,1,5")
    assert page.texts(".fault:not(:empty)") == ["Enter a number from 0 to 1."]
    page.find("[name=min_p]").send_keys(Keys.BACKSPACE * 2)
    page.set()
    assert page.ask("") == STORY
    sent = page.requests()[-1]
    assert (sent["temperature"], sent["top_p"], sent["min_p"]) == (0.2, 0.5, 0.1)


@pytest.mark.parametrize("way", ["escape", "button"])
def test_a_reply_streams_until_it_is_stopped_and_then_the_server_stops_too(page, server, way):
    before = cancelled(server)
    page.start_endless_reply()
    page.wait_until(lambda: re.search(r" [\d.]+ tokens/s", page.text(".figures")))
    assert page.text("#send") == "Stop"
    if way == "escape":
        page.press(Keys.ESCAPE)
    else:
        page.find("#send").click()
    page.wait_for_end()
    server.wait_until(lambda: cancelled(server) == before + 1)
    assert page.text("#notices") == ""
    assert page.text(".figures").startswith("Stopped")

    kept = page.text(".reply")
    assert page.ask("(story)") == STORY
    assert page.last_sent() == ["Go on", kept, "(story)"]


def test_a_double_click_sends_once_and_escape_closes_a_panel_before_it_stops(open_page, server):
    page = open_page(server, (900, 600))
    page.run("settings.temperature.value = 0")
    page.press("Go on")
    ActionChains(page.browser).double_click(page.find("#send")).perform()
    for panel in ("#panel", "#chats"):
        page.find(f"{panel}-toggle").click()
        assert page.find(panel).is_displayed()
        page.press(Keys.ESCAPE)
        assert (page.find(panel).is_displayed(), page.focused()) == (False, "message")
    length = len(page.text(".reply"))
    page.wait_until(lambda: len(page.text(".reply")) > length)
    assert (page.text("#send"), len(page.requests())) == ("Stop", 1)


def test_a_click_that_was_meant_for_stop_does_not_send_the_draft(page):
    page.start_fed_reply()
    page.press("Half a thou")
    # However long it is held.
    ActionChains(page.browser).click_and_hold(page.find("#send")).perform()
    page.run("""
        const observer = new MutationObserver(() => { observer.disconnect(); send.click(); });
        observer.observe(send, { childList: true });""")
    page.feed("Done.", ends=True)
    ActionChains(page.browser).pause(0.8).release().perform()
    assert (page.draft(), len(page.requests())) == ("Half a thou", 1)
    page.click("#send")
    assert page.last_sent()[-1] == "Half a thou"


def test_escape_in_the_settings_of_a_wide_screen_leaves_the_reply_running(page):
    page.start_endless_reply()
    page.find("[name=seed]").send_keys("1", Keys.ESCAPE)
    length = len(page.text(".reply"))
    page.wait_until(lambda: len(page.text(".reply")) > length)
    assert (page.text("#send"), page.focused()) == ("Stop", "message")


def test_a_reply_that_was_cut_short_can_be_continued(page):
    page.set(temperature=0, max_completion_tokens=5)
    assert page.ask("Go on") == "!" * 5
    page.click(".continue")
    page.wait_for_end()
    assert (page.texts(".reply"), page.last_sent()) == (["!" * 10], ["Go on", "!" * 5])
    assert page.text(".figures").startswith("Reached the length limit · 10 tokens")


def test_continuing_does_not_double_the_spaces_that_a_template_would_trim(page):
    page.start_fed_reply()
    page.feed("| a |\n|-|\n")
    page.wait_for_texts(".reply th", ["a"])
    page.press(Keys.ESCAPE)
    page.wait_for_end()
    page.click(".continue")
    page.feed("\n| b |", ends=True)
    assert (page.last_sent()[-1], page.texts(".reply td")) == ("| a |\n|-|", ["b"])


def test_a_limit_that_leaves_no_text_is_told_of(page):
    page.set(max_completion_tokens=2)
    assert page.ask("(thought)") == ""
    assert page.text(".figures").startswith("Reached the length limit")


def test_a_full_context_says_so_and_goes_on_without_the_oldest_turns(open_page, model):
    with serve(model, max_context=256, draft="off") as server:
        page = open_page(server)
        page.set(temperature=0)
        for number in (1, 2, 3):
            assert page.ask(f"{number}(story)") == STORY

        # By a message.
        message = "long " * 14 + "(story)"
        page.ask(message)
        assert "context of 256 tokens is full" in page.text("#notices p")
        assert (page.texts("#notices button"), page.draft()) == ([FORGET, "New chat"], message)
        page.click("#notices button:first-of-type")
        page.wait_for_end()
        assert page.last_sent() == ["3(story)", STORY, message]
        assert (page.texts(".reply"), page.text("#notices")) == ([STORY] * 4, "")
        assert page.texts(".divider + * .message") == ["3(story)"]

        # By a reply, and then by that turn alone.
        begun = page.ask("Go")
        assert page.text(".figures").startswith("The context is full")
        page.reload()
        for _ in range(2):
            page.wait_until(lambda: FORGET in page.texts("#notices button"))
            page.click("#notices button:first-of-type")
            page.wait_for_end()
        assert page.last_sent()[0] == "Go"
        assert len(page.text(".reply")) > len(begun) + 100
        assert "This turn alone" in page.text("#notices p")

    with serve(model, max_context=1024, port=server.port):
        page.reload()
        page.wait_until(lambda: page.texts(".divider"))
        assert page.text("#notices") == ""
        page.click(".divider button")
        page.click(".continue")
        page.wait_for_end()
        assert page.last_sent()[0] == "1(story)"
        page.click("#notices button")
        page.wait_for_texts("article, #notices *", [])
        assert page.focused() == "message"


def test_a_long_prompt_shows_how_far_it_has_been_read(page):
    page.start_fed_reply()
    progress = '{"total": 8000, "cache": 1000, "processed": 2000, "time_ms": 4000}'
    page.run("seen.feed(arguments[0])", f'{{"choices": [], "prompt_progress": {progress}}}')
    said = "Reading the prompt: 2,000 of 8,000 tokens · 250 tokens/s · about 24 s to go"
    page.wait_for_texts(".figures", [said])
    assert page.find("progress").get_property("position") == 0.25
    page.feed("Done.", ends=True)
    assert not page.find("progress").is_displayed()


def test_a_served_adapter_can_be_chosen_and_stays_chosen(open_page, model, tmp_path):
    save_tuned(peft, load_base(model), tmp_path)
    with serve(model, "--adapter", f"<b>pirate={tmp_path}") as server:
        page = open_page(server)
        assert page.texts("#adapter option") == ["No adapter", "<b>pirate"]
        page.ask("(story)")
        assert "model" not in page.requests()[-1]
        Select(page.find("#adapter")).select_by_index(1)
        page.reload()
        assert page.ask("(story)") == STORY
        assert page.requests()[-1]["model"] == "<b>pirate"
        assert page.text(".figures").endswith(" · <b>pirate")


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
    assert page.find("tr:first-child td:nth-of-type(2) .bar").accessible_name == "0 to 1 of 4"


def test_tab_reaches_every_control_and_each_has_a_name(page):
    page.ask("(guide)")
    page.run("document.getElementById('new-chat').focus()")
    controls = "button, input, select, textarea, summary, a, [tabindex='0']"
    shown = f"[...document.querySelectorAll({controls!r})].filter((c) => c.checkVisibility())"
    expected = page.run(f"return {shown}")
    assert len(expected) == 22
    for control in expected:
        assert page.browser.switch_to.active_element == control
        assert control.accessible_name
        if control != expected[-1]:
            page.press(Keys.TAB)


def test_a_phone_fits_everything_and_shows_a_panel_on_demand(open_page, server):
    page = open_page(server, PHONE)
    fits = "return [...document.querySelectorAll('html, #scroller, aside, nav')]"
    fits += ".every((each) => each.scrollWidth <= each.clientWidth)"
    page.ask("w" * 80 + "(markup)")
    page.ask("(guide)")
    assert page.run(fits)
    # Code keeps its lines, and scrolls by itself.
    code = page.find("pre")
    assert code.get_property("scrollWidth") > 1.5 * code.get_property("clientWidth")
    assert not page.find("#settings").is_displayed()

    page.click("#chats-toggle")
    assert (page.run(fits), page.find("#chat-list a").is_displayed()) == (True, True)
    page.click("#panel-toggle")
    assert page.run(fits)
    page.find("[name=temperature]").send_keys("3", Keys.ESCAPE)
    assert (page.find("#settings").is_displayed(), page.focused()) == (False, "message")
    # A bad setting sends nothing, and is shown.
    page.press("Hi", Keys.ENTER)
    assert (len(page.requests()), page.focused()) == (2, "temperature")


def test_the_key_is_asked_for_once_and_an_error_goes_with_the_next_success(open_page, model):
    with serve(model, api_key="sésame", max_context=64, draft="off") as server:
        page = open_page(server)
        assert (page.focused(), page.find("#composer").is_displayed()) == ("key", False)
        page.press("wrong", Keys.ENTER)
        page.wait_until(lambda: "does not accept this key" in page.text("#notices"))
        page.press("sésame", Keys.ENTER)
        page.wait_until(lambda: page.focused() == "message")
        assert page.text("#notices") == ""

        page.ask("long " * 13)
        assert "fills the model's context of 64 tokens" in page.text("#notices")
        assert page.draft() == "long " * 13
        page.wait_for_texts(".message, #chat-list a", [])
        page.find("#message").clear()
        page.set()
        assert (page.ask("(story)"), page.text("#notices")) == (STORY, "")
        page.reload()
        assert not page.find("#unlock").is_displayed()


def test_a_server_that_freezes_or_dies_is_reported_and_found_again(open_page, model):
    with serve(model, served_model_name="first", draft="off") as server:
        page = open_page(server)
        page.start_endless_reply()
        server.process.send_signal(signal.SIGSTOP)
        page.wait_until(lambda: "server has stopped answering" in page.text("#notices"))
        length = len(page.text(".reply"))
        server.process.send_signal(signal.SIGCONT)
        page.wait_until(lambda: len(page.text(".reply")) > length)
        assert page.text("#notices") == ""

        server.process.kill()
        server.process.wait()
    page.wait_for_end()
    assert "connection to the server was lost" in page.text("#notices")
    assert page.text(".figures").startswith("Broken off")
    page.find("#new-chat").click()
    page.ask("(story)")
    assert "cannot be reached" in page.text("#notices")

    with serve(model, served_model_name="second", port=server.port):
        page.wait_for_texts("#model, #notices", ["second", ""])
        assert page.ask("") == STORY
