"""The chat page's chats: their versions, and how they are kept, listed and exported."""

import contextlib
import json

from selenium.webdriver import Keys

from chat_page import STORY
from data_support import assistant, dry_run, user

# Every later release must still open this.
STORE_VERSION_1 = """
const persona = { system: "Be brief.", adapter: "" };
const turn = { chat: "c", id: "a", parent: "", createdMs: 1, message: "Tide?", persona,
  forgotten: 0, reasoning: "Hm.", content: "At six.", ending: "stop",
  figures: { tokens: 3, isEstimate: false, tokensPerS: 20, firstS: 0.5, context: [30, 100] } };
const request = indexedDB.open("shardlm", 1);
request.onupgradeneeded = () => {
  const chats = request.result.createObjectStore("chats", { keyPath: "id" });
  const turns = request.result.createObjectStore("turns", { keyPath: ["chat", "id"] });
  chats.put({ id: "c", title: "Tides", updatedMs: 2, leaf: "a", persona });
  turns.put(turn);
  turns.put({ ...turn, id: "b", createdMs: 2, content: "At", ending: "stopped" });
};
await new Promise((done) => { request.onsuccess = done; });
request.result.close();
"""

# A transaction waits for those before it.
STORED = """
const request = indexedDB.open("shardlm");
await new Promise((done) => { request.onsuccess = done; });
const turns = request.result.transaction("turns").objectStore("turns").getAll();
await new Promise((done) => { turns.onsuccess = done; });
request.result.close();
return turns.result;
"""


def choose(page, action):
    """For the oldest chat."""
    if not page.find(f"#chat-list .{action}").is_displayed():
        page.click("#chat-list summary")
    page.click(f"#chat-list .{action}")


def downloaded(page, path):
    page.wait_until(lambda: path.exists() and path.stat().st_size)
    return path


def test_a_chat_keeps_its_turns_and_a_new_one_leaves_it_in_the_list(page):
    page.press("Hello")
    page.press(Keys.ENTER, holding=Keys.SHIFT)
    assert page.ask("(story)") == STORY
    assert page.ask("(thought)") == "Four!"
    first = [user("Hello\n(story)"), assistant(STORY), user("(thought)")]
    assert page.requests()[-1]["messages"] == first
    page.find("#new-chat").click()
    page.ask("(story)")
    assert page.texts(".message") == page.last_sent() == ["(story)"]
    assert page.texts("#chat-list a") == ["(story)", "Hello (story)"]

    page.click("#chat-list a")
    page.wait_for_texts(".reply", [STORY, "Four!"])
    page.ask("(story)")
    thought = assistant("Four!", reasoning_content="Two and two.")
    assert page.requests()[-1]["messages"] == [*first, thought, user("(story)")]


def test_edit_and_retry_make_versions_and_lose_none(page):
    page.ask("1(story)")
    page.ask("2(story)")
    page.click("article:first-child .edit")
    page.press("typo", Keys.ESCAPE)
    assert (page.texts(".message"), page.focused()) == (["1(story)", "2(story)"], "Edit")
    page.press(Keys.ENTER)
    assert page.ask("(thought)") == "Four!"
    assert page.texts(".message") == page.last_sent() == ["1(story)(thought)"]
    page.click(".retry")
    page.wait_for_end()
    assert (len(page.requests()), page.last_sent()) == (4, ["1(story)(thought)"])
    assert page.text(".versions span") == "3 / 3"

    page.click("[aria-label='Previous version']")
    page.press(Keys.ENTER)
    assert page.texts(".message") == ["1(story)", "2(story)"]
    page.run(STORED)
    page.reload()
    page.wait_for_texts(".versions span", ["1 / 3", "1 / 1"])


def test_a_retry_that_gets_nothing_leaves_the_old_reply_and_an_open_edit(page):
    page.ask("1(story)")
    page.ask("2(story)")
    page.click(".edit")
    page.press(" and more")
    page.run("seen.isFed = true")
    page.click("article:first-child .retry")
    page.wait_for_texts(".message", ["1(story)"])
    page.press(Keys.ESCAPE)
    page.wait_for_texts(".reply", [STORY, STORY])
    assert page.find(".editor textarea").get_property("value") == "2(story) and more"
    assert len(page.run(STORED)) == 2


def test_each_chat_keeps_its_own_system_prompt(page):
    page.set(system="Be a pirate.")
    page.ask("1(story)")
    page.find("#new-chat").click()
    page.set(system=" In SQL.")
    page.ask("2(story)")
    assert page.last_sent()[0] == "Be a pirate. In SQL."
    page.click("#chat-list a")
    page.wait_for_texts(".message", ["1(story)"])
    page.ask("(story)")
    assert page.last_sent()[0] == "Be a pirate."


def test_saving_a_reply_under_way_redraws_neither_the_list_nor_other_turns(page):
    page.ask("(story)")
    page.wait_until(
        lambda: page.run("return performance.getEntriesByName(`${origin}/v1/models`)[1]")
    )
    page.start_fed_reply()
    page.run("""
        const observer = new MutationObserver(() => { seen.isRedrawn = true; });
        for (const each of [chats, turns.firstElementChild]) {
          observer.observe(each, { subtree: true, childList: true, attributes: true });
        }""")
    page.feed("So far")
    page.wait_until(lambda: any(turn["content"] == "So far" for turn in page.run(STORED)))
    page.wait_until(page.find(".copy").is_displayed)
    assert not page.run("return seen.isRedrawn")


def test_a_reload_keeps_the_chat_the_settings_the_draft_and_a_reply_under_way(page):
    page.set(system="Be brief.", top_p="0,5", thinking="off")
    page.ask("(story)")
    page.start_endless_reply()
    page.wait_until(lambda: any("!!" in turn["content"] for turn in page.run(STORED)))
    page.press("Half a thou")
    page.reload()
    page.wait_for_texts(".message", ["(story)", "Go on"])
    assert (page.texts(".reply")[0], page.text(".reply")[:2]) == (STORY, "!!")
    # Whether the page lives to see its connection end is up to the browser.
    assert page.text(".figures").startswith(("Broken off", "Unfinished"))
    assert page.draft() == "Half a thou"
    values = "return ['system', 'top_p', 'thinking'].map((name) => settings[name].value)"
    assert page.run(values) == ["Be brief.", "0,5", "off"]


def test_a_reply_goes_on_while_another_chat_is_open(page):
    page.start_fed_reply()
    page.feed("One")
    page.find("#new-chat").click()
    page.wait_for_texts("article, #send", ["Send"])
    assert page.texts("#chat-list .replying") == ["Go on"]
    page.feed(" two", ends=True)
    page.click("#chat-list a")
    page.wait_for_texts(".reply", ["One two"])


def test_a_chat_is_renamed_and_deleted_and_deleting_can_be_undone(page):
    page.ask("(story)")
    page.find("#new-chat").click()
    page.ask("(thought)")
    page.reload()
    page.wait_for_texts("#chat-list a", ["(thought)", "(story)"])
    for keys in (["<b>Tales", Keys.ENTER], ["No", Keys.ESCAPE]):
        choose(page, "rename")
        page.press(*keys)
        assert page.focused() == "<b>Tales"

    choose(page, "delete")
    page.wait_for_texts("#chat-list a", ["(thought)"])
    assert len(page.run(STORED)) == 1
    page.wait_until(lambda: page.focused() == "Undo")
    page.press(Keys.ENTER)
    assert len(page.run(STORED)) == 2
    page.reload()
    page.wait_for_texts("#chat-list a", ["(thought)", "<b>Tales"])
    page.click("#chat-list a")
    page.wait_for_texts(".reply", [STORY])
    choose(page, "delete")
    page.wait_for_texts(".reply, #chat-list a", ["(thought)"])
    page.click("#undo button")
    page.click("#chat-list a")
    page.wait_for_texts(".reply", [STORY])


def test_an_export_is_a_row_that_train_reads(page, model, downloads):
    page.set(system="Be brief.", temperature=0, max_completion_tokens=30)
    page.ask("../Köln (thought)")
    page.ask("Go on")
    choose(page, "export")
    one = downloaded(page, downloads / "Köln-thought.jsonl")
    messages = [{"role": "system", "content": "Be brief."}, user("../Köln (thought)")]
    messages += [assistant("Four!", reasoning_content="Two and two."), user("Go on")]
    assert json.loads(one.read_text()) == {"messages": [*messages, assistant("!" * 30, weight=0)]}
    one.unlink()

    page.find("#new-chat").click()
    page.ask("(story)")
    page.reload()
    page.wait_until(page.find("#export-all").is_displayed)
    page.click("#export-all")
    both = downloaded(page, downloads / "chats.jsonl")
    # That template's cue is not part of a finished turn.
    template = downloads / "template.jinja"
    cue = "'<' ~ messages[-1].content.split('(')[-1][:-1] ~ '>'"
    template.write_text((model / "chat_template.jinja").read_text().replace(cue, "''"))
    rows = dry_run(model, both, chat_template=template)["data"]
    both.unlink()
    learned = [sum(label != -100 for label in row["labels"]) for row in rows]
    replies = ["<think>Two and two.</think>Four!", STORY]
    assert learned == [len(reply.encode()) + 1 for reply in replies]


@contextlib.contextmanager
def other_tab(page, open_page, server):
    browser, first = page.browser, page.browser.current_window_handle
    messages = page.texts(".message")
    page.run(STORED)
    browser.switch_to.new_window("tab")
    open_page(server, is_first_visit=False)
    page.wait_for_texts("#chat-list a", messages[:1])
    page.click("#chat-list a")
    page.wait_for_texts(".message", messages)
    yield
    page.run(STORED)
    browser.close()
    browser.switch_to.window(first)


def test_a_reply_under_way_in_one_tab_is_continued_as_a_version_in_another(page, open_page, server):
    page.set(temperature=0, max_completion_tokens=2)
    page.start_fed_reply()
    page.feed("One")
    page.wait_until(lambda: page.run(STORED)[0]["content"])
    with other_tab(page, open_page, server):
        page.click(".continue")
        page.wait_for_end()
    page.feed(" two", ends=True)
    page.wait_for_texts(".versions span", ["1 / 2"])
    assert sorted(turn["content"] for turn in page.run(STORED)) == ["One two", "One!!"]


def test_a_turn_that_another_tab_has_gone_on_from_is_not_taken_back(page, open_page, server):
    page.ask("1(story)")
    page.start_fed_reply()
    with other_tab(page, open_page, server):
        page.ask("3(story)")
    page.press(Keys.ESCAPE)
    page.wait_for_end()
    page.reload()
    page.wait_for_texts(".message", ["1(story)", "Go on", "3(story)"])
    assert page.texts(".figures")[1].startswith("No reply, so later ones do not see")


def test_a_full_store_is_reported_and_catches_up_once_it_has_room(page):
    page.run("""
        seen.put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = () => { throw new DOMException("Full"); }
    """)
    assert page.ask("1(story)") == STORY
    assert "cannot store chats. Full." in page.text("#notices")
    page.run("IDBObjectStore.prototype.put = seen.put")
    page.ask("2(story)")
    page.wait_for_texts("#notices", [""])
    assert [turn["content"] for turn in page.run(STORED)] == [STORY] * 2


def test_chats_of_format_1_open(page, open_page, server):
    page.browser.get(f"{server.url}/icon.svg")
    page.run("indexedDB.deleteDatabase('shardlm');" + STORE_VERSION_1)
    open_page(server, is_first_visit=False)
    page.wait_for_texts("#chat-list a", ["Tides"])
    page.click("#chat-list a")
    figures = "3 tokens · 20.0 tokens/s · first after 0.50 s · context 30% full"
    shown = ["Tide?", "Hm.", "At six.", "1 / 2", figures]
    page.wait_for_texts(".message, .reasoning p, .reply, .versions span, .figures", shown)
    assert page.find("#system").get_property("value") == "Be brief."
