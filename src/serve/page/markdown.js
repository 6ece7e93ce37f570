// Shows a reply as Markdown. markdown-it only parses: elements are made from its tokens, so no
// string of a model's becomes markup, an image or a link that runs something.

import { make, patch } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

/** @typedef {ReturnType<typeof parser.parse>[number]} Token */

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
parser.validateLink = (/** @type {string} */ url) => /^(https?:\/\/|mailto:)/i.test(url);
// A list of sources, as "[1]: https://...", would vanish.
parser.disable("reference");

// Markdown would take a formula's backslashes and stars for its own.
const formula =
  /\\\([^`]{1,999}?\\\)|\\\[[^`]{1,999}?\\\]|\$\$[^`]{1,999}?\$\$|\$(?!\s)[^$`\n]{1,200}(?<!\s)\$(?!\w)/y;
parser.inline.ruler.before("escape", "formula", (state, isSilent) => {
  formula.lastIndex = state.pos;
  const [text] = formula.exec(state.src) ?? [];
  if (!text || formula.lastIndex > state.posMax) return false;
  if (!isSilent) state.push("formula", "", 0).content = text;
  state.pos += text.length;
  return true;
});

// Past these, guessing at a text's end costs more than it is worth.
const mostGuessedCharacters = 4000;
const mostGuessedColumns = 30;

/**
 * @param {unknown} url
 * @param {string[]} text
 */
function makeLink(url, ...text) {
  // Such as [text](), which would lead back here.
  if (!url) return make("span", {}, ...text);
  const href = `${url}`;
  return make("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...text);
}

/**
 * The attributes of what scrolls sideways, so that a keyboard can do it.
 * @param {string} name
 */
function scrolling(name) {
  return { tabindex: "0", role: "group", "aria-label": name };
}

/** @param {Token} token */
function makeCodeBlock({ info, content }) {
  const language = make("span", {}, info.trim().split(/\s/)[0]);
  const copy = make("button", { type: "button", class: "copy", "aria-label": "Copy code" }, "Copy");
  // A last line end would run the command that it is pasted as.
  const code = make("pre", scrolling("Code"), make("code", {}, content.replace(/\n$/, "")));
  return make("div", { class: "code" }, make("div", { class: "caption" }, language, copy), code);
}

/** @param {Token} token */
function makeContainer(token) {
  if (token.tag === "a") return makeLink(token.attrGet("href"));
  const element = document.createElement(token.tag);
  if (token.level === 0 && token.block) element.dir = "auto";
  const start = token.attrGet("start");
  if (start !== null) element.setAttribute("start", `${start}`);
  // The policy allows no style attribute.
  const alignment = `${token.attrGet("style")}`.match(/^text-align:(\w+)$/);
  if (alignment) element.className = alignment[1];
  return element;
}

/** @param {Token} token */
function makeLeaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children ?? []);
    case "fence":
    case "code_block":
      return makeCodeBlock(token);
    case "code_inline":
      return make("code", {}, token.content);
    case "image":
      return makeLink(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "softbreak":
    case "hardbreak":
      return make("br", {});
    case "hr":
      return make("hr", {});
    default:
      return token.content;
  }
}

/** @param {Token[]} tokens */
function build(tokens) {
  const root = new DocumentFragment();
  /** @type {ParentNode[]} */
  const open = [root];
  // The paragraphs of a tight list are hidden.
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    const parent = open[open.length - 1];
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting > 0) {
      const element = makeContainer(token);
      const isTable = token.tag === "table";
      parent.append(
        isTable ? make("div", { class: "table", ...scrolling("Table") }, element) : element,
      );
      open.push(element);
    } else {
      parent.append(makeLeaf(token));
    }
  }
  return root;
}

/**
 * Guesses how an unfinished text goes on, so that its marks do not show for a moment.
 * @param {string} text
 */
function roundedOff(text) {
  if (text.length > mostGuessedCharacters) return text;
  // A last line of marks may become a fence, a rule, an item or a table's second line.
  const bare = text.replace(/(^|\n)[-=*_`~#>|: ]*$/, "").replace(/[*`]{1,3}$/, "");
  const last = parser.parse(bare, {}).findLast(({ nesting }) => nesting === 0);
  if (last?.type !== "inline") return bare;

  const line = last.content.slice(last.content.lastIndexOf("\n") + 1);
  if (line.startsWith("|")) {
    const columns = line.replace(/\|$/, "").split("|").length - 1;
    return `${bare.trimEnd()}\n${"|-".repeat(Math.min(columns, mostGuessedColumns))}|`;
  }
  // The parser leaves as text the marks that it has not found the end of.
  const parts = last.children ?? [];
  const inLine = parts.slice(parts.findLastIndex(({ tag }) => tag === "br") + 1);
  const plain = inLine.map(({ type, content }) => (type === "text" ? content : "_")).join("");
  const [prose, code] = plain.split(/`(?=\S)/);
  const stars = prose.match(/(?<![\w*])\*{1,3}(?=[^\s*]|$)/g) ?? [];
  const ends = (code === undefined ? "" : "`") + stars.slice(-2).join("");
  return ends && bare.trimEnd().endsWith(line) ? bare.trimEnd() + ends : bare;
}

export class MarkdownView {
  element = make("div", { class: "reply" });
  // What more text can no longer change is not parsed again.
  #settledBlocks = 0;
  #settledLines = 0;

  /** @param {string} text */
  showWhole(text) {
    this.#settledBlocks = 0;
    this.#settledLines = 0;
    patch(this.element, [...build(parser.parse(text, {})).childNodes]);
  }

  /** @param {string} text It starts with what was shown last. */
  showGrowing(text) {
    const lines = text.split(/\r\n?|\n/).slice(this.#settledLines);
    const tokens = parser.parse(roundedOff(lines.join("\n")), {});
    const drawn = [...build(tokens).childNodes];
    patch(this.element, drawn, this.#settledBlocks);
    if (drawn.length <= 2) return;
    // By whole lines alone, as "2" is a paragraph until its dot has come.
    const whole = parser.parse(lines.slice(0, -1).join("\n"), {});
    const blocks = whole.filter(({ level, nesting }) => level === 0 && nesting >= 0);
    if (blocks.length <= 2) return;
    this.#settledBlocks += blocks.length - 2;
    this.#settledLines += blocks.at(-2)?.map?.[0] ?? 0;
  }
}
