// Keeps a growing reply's end in view, unless the user has scrolled up from it.

import { find } from "./dom.js";

const scroller = find("scroller", HTMLElement);
const turnList = find("turns", HTMLElement);
const endButton = find("to-end", HTMLButtonElement);

export let isFollowing = true;
let lastTop = 0;

function noticeScrolling() {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
  if (isAtEnd || scroller.scrollTop < lastTop) isFollowing = isAtEnd;
  lastTop = scroller.scrollTop;
  endButton.hidden = isFollowing;
}

function follow() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

/**
 * For whatever may shorten the scroll range. The browser then scrolls up too, and by the next
 * frame that cannot be told from the user's doing.
 * @param {() => void} change
 */
export function keepingPlace(change) {
  // The event of a scroll that has just begun is still to come.
  noticeScrolling();
  change();
  follow();
}

export function scrollToEnd() {
  isFollowing = true;
  endButton.hidden = true;
  follow();
}

/** Until the user is back at the end. */
export function holdStill() {
  isFollowing = false;
}

scroller.addEventListener("scroll", noticeScrolling);
endButton.addEventListener("click", () => {
  scrollToEnd();
  scroller.focus();
});
const observer = new ResizeObserver(follow);
observer.observe(turnList);
observer.observe(scroller);
new MutationObserver(follow).observe(turnList, { subtree: true, attributeFilter: ["open"] });
