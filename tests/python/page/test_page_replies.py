"""How the chat page shows a reply: as Markdown, as it grows, and never as markup."""

import random

import pytest
from selenium.webdriver import Keys

from chat_page import AT_END, CODE, GUIDE, MARKUP

# Without what only the style needs.
OUTLINE = """
const outline = (node) => {
  if (node instanceof Text) return node.data;
  const inner = [...node.childNodes].map(outline).join("");
  if (node.matches(".caption")) return "";
  return node.matches("div, code:is(pre > *)") ? inner : `${node.localName}(${inner})`;
};
"""

DRAW = f"""{OUTLINE}
const {{ MarkdownView }} = await import(new URL("markdown.js", location));
const draw = (texts, how) => {{
  const view = new MarkdownView();
  for (const text of texts) view[how](text);
  return outline(view.element);
}};
"""

WHOLE = {
    "# Tide\n\n*in* and ~~out~~\nagain": "h1(Tide)p(em(in) and s(out)br()again)",
    "3. a\n   - b\n4. c": "ol(li(aul(li(b)))li(c))",
    "Use ```this``` one": "p(Use code(this) one)",
    "````md\n```js\nx\n```\n````\nEnd": "pre(```js\nx\n```)p(End)",
    "~~~\n**a**\n\n\n  b\n~~~": "pre(**a**\n\n\n  b)",
    "1. Run:\n   ```sh\n   ls\n   ```\n2. See": "ol(li(Run:pre(ls))li(See))",
    "```\n```sh\n```": "pre(```sh)",
    "```py\r\nopen\r\n": "pre(open)",
    "> main.py [1]\n\n[1]: https://a.org": "blockquote(p(main.py [1]))p([1]: a(https://a.org))",
    r"\[ \{a\} \] $a*b*c$ \(x_1\)": r"p(\[ \{a\} \] $a*b*c$ \(x_1\))",
    "$5 or **$6**, `$a` or `$b`": "p($5 or strong($6), code($a) or code($b))",
    "2 * 3 * 4, a_b_c &amp; 1 < 2": "p(2 * 3 * 4, a_b_c & 1 < 2)",
}

GROWING = {
    "Use **the": "p(Use strong(the))",
    "Use **these*": "p(Use strong(these))",
    "Use **": "p(Use)",
    "- *a `b": "ul(li(em(a code(b))))",
    "- **a `b` c": "ul(li(strong(a code(b) c)))",
    "2 * 3": "p(2 * 3)",
    "Ports:\n-": "p(Ports:)",
    "| a | b": "table(thead(tr(th(a)th(b))))",
    "| a | b |\n| --": "table(thead(tr(th(a)th(b))))",
    "| a | b |\n|-|-|\n| 1": "table(thead(tr(th(a)th(b)))tbody(tr(td(1)td())))",
    "```\n| a **b\n``": "pre(| a **b)",
}

HOSTILE = """![a](http://127.0.0.1:9/a.png) ![b](/icon.svg) ![c](data:image/png;base64,AAAA)
[d](javascript:alert(1)) [e](JaVa&#x53;cript:alert(1)) <javascript:alert(1)> [f](/v1/models) [g]()
[h](https://example.org/?q="onclick="x 'title') [i][j]

[j]: data:text/html,x

<iframe src="/"></iframe><style>* {display: none}</style><form><input autofocus></form>

```"><img src=x>
</code></pre><svg onload=alert(1)>
```
"""


def long_reply(sections):
    """About 110 tokens a section."""
    rows = "".join(f"| Port {n} | **{n}** |\n" for n in range(4))
    section = "## Part {0}\n\nThe *tide* comes in.\n\n1. oars\n2. `rope`\n\n| A | B |\n|-|-|\n"
    section += rows + "\n```js\n{1}\n```\n\n"
    return "".join(section.format(n, CODE * 2) for n in range(sections))


def in_pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


def test_a_list_a_table_and_code_are_rendered_and_sent_back_as_they_came(page):
    page.ask("(guide)")
    table = "table(thead(tr(th(Port)th(Hour)))tbody(tr(td(Vell)td(6))))"
    expected = f"p(Use strong(these):)ul(li(oars)li(code(rope))){table}pre({CODE})"
    assert page.run(f"{OUTLINE} return outline(arguments[0])", page.find(".reply")) == expected
    assert page.find(".reply td").value_of_css_property("text-align") == "right"
    page.ask("(story)")
    assert page.last_sent()[1] == GUIDE


@pytest.mark.parametrize(("cases", "how"), [(WHOLE, "showWhole"), (GROWING, "showGrowing")])
def test_fences_and_marks_are_read_as_meant(page, cases, how):
    drawn = page.run(f"{DRAW} return arguments[0].map((text) => draw([text], '{how}'))", [*cases])
    assert dict(zip(cases, drawn, strict=True)) == cases


def test_a_growing_reply_looks_the_same_however_it_came(page):
    seeded = random.Random(1)
    lines = [*GUIDE.split("\n"), "", "", "1. a", "2. b", "   more", "> c", "---", "===", "    d"]
    texts = ["\n".join(seeded.choices(lines, k=14)) for _ in range(40)]
    differing = page.run(
        f"""{DRAW} return arguments[0].flatMap((text) => {{
          const view = new MarkdownView();
          const starts = [...text].map((_, length) => text.slice(0, length + 1));
          return starts.find((start) => {{
            view.showGrowing(start);
            return outline(view.element) !== draw([start], "showGrowing");
          }}) ?? [];
        }})""",
        texts,
    )
    assert differing == []


def test_markup_from_the_user_the_model_and_the_server_stays_text(page):
    assert page.ask(MARKUP + " **a**(markup)") == MARKUP
    assert page.text(".message") == MARKUP + " **a**(markup)"
    assert page.text(".reasoning p") == "<i>Why?</i>"
    assert page.text("#model") == "<i>tiny"
    assert page.text("#chat-list a") == MARKUP[:60]
    assert page.texts("#turns p *, #model *, #job *, #chat-list a *") == []


def test_a_reply_runs_nothing_loads_nothing_and_links_only_to_the_web(page):
    loaded = "return performance.getEntriesByType('resource').filter((r) => r.initiatorType"
    loaded += " !== 'fetch').map((r) => r.name).filter((name) => !name.endsWith('/icon.svg'))"
    before = page.run(loaded)
    page.start_fed_reply()
    page.feed(*in_pieces(HOSTILE), ends=True)
    made = page.run("return [...document.querySelectorAll('.reply *')].map((e) => e.localName)")
    assert set(made) == {"p", "a", "br", "span", "div", "button", "pre", "code"}
    links = page.run("return [...document.querySelectorAll('.reply a')].map((a) => a.href)")
    assert links == ["http://127.0.0.1:9/a.png", "https://example.org/?q=%22onclick=%22x"]
    assert page.texts(".reply a[rel~=noreferrer][target=_blank]") == ["Image: a", "h"]
    assert page.text(".reply pre") == "</code></pre><svg onload=alert(1)>"
    assert page.run(loaded) == before


def test_reasoning_is_folded_away_above_the_reply(page):
    assert page.ask("(thought)") == "Four!"
    assert not page.find(".reasoning p").is_displayed()
    page.click(".reasoning summary")
    assert page.find(".reasoning p").text == "Two and two."


@pytest.mark.parametrize("is_secure", [True, False])
def test_a_reply_and_a_block_of_code_can_be_copied(page, is_secure):
    """Over plain HTTP from another machine, a page has no navigator.clipboard."""
    if not is_secure:
        page.run("delete Navigator.prototype.clipboard")
    page.ask("(guide)")
    for button, text in {".code .copy": CODE, ".actions .copy": GUIDE}.items():
        page.run("for (const note of document.querySelectorAll('.outcome')) note.remove()")
        page.find(button).click()
        page.wait_for_texts(".outcome", ["Copied"])
        page.find("#message").clear()
        page.set()
        page.press("v", holding=Keys.CONTROL)
        assert page.draft() == text


def test_5000_tokens_leave_the_readers_place_selection_and_focus_alone(page):
    text = long_reply(80)
    pieces = in_pieces(text)
    assert len(pieces) > 5000
    page.start_fed_reply()
    page.feed(*pieces[:1000])
    page.wait_until(lambda: len(page.texts(".reply h2")) > 10)
    assert page.run(AT_END)

    page.run("""
        const code = document.querySelectorAll('.reply pre')[3];
        code.scrollIntoView();
        code.focus();
        getSelection().selectAllChildren(code);
        // Only the blocks that are still being written may change.
        seen.early = 0;
        new MutationObserver((changes) => {
          const blocks = [...document.querySelector('.reply').children].slice(0, 40);
          seen.early += changes.filter((c) => blocks.some((b) => b.contains(c.target))).length;
        }).observe(turns, { subtree: true, childList: true, characterData: true });""")
    place = "return [document.activeElement.getBoundingClientRect().top, `${getSelection()}`]"
    before = page.run(place)
    for start in range(1000, len(pieces), 100):
        page.feed(*pieces[start : start + 100])
    page.wait_until(lambda: len(page.texts(".reply h2")) == 80)
    page.feed(ends=True)
    assert (page.run(place), before[1]) == (before, CODE * 2)
    assert page.run("return seen.early") == 0
    assert (len(page.texts(".reply table")), page.texts(".reply pre")) == (80, [CODE * 2] * 80)
    page.click("#to-end")
    assert page.run(AT_END)


def test_a_thought_that_is_being_read_stays_open(open_page, server):
    page = open_page(server, (900, 300))
    page.start_fed_reply()
    page.feed("Hm.\n" * 50, field="reasoning_content")
    page.wait_until(lambda: page.run("return scroller.scrollTop > 500"))
    page.run("scroller.scrollTop = 200")
    page.feed("Four!", ends=True)
    assert page.run("return scroller.scrollTop") == 200


def test_a_reply_that_comes_before_the_next_frame_is_followed(open_page, server):
    """The welcome is taller than the new turn, so the browser itself scrolls up as it goes."""
    page = open_page(server, (900, 240))
    page.wait_until(lambda: page.run(AT_END))
    page.press("(story)")
    page.run("send.click(); turns.lastChild.style.minHeight = '900px'")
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
