// Keeps chats and settings in the browser. docs/chat-page.md has the format, which later releases
// must go on reading.

/**
 * @typedef {import("./chat.js").Header} Header
 * @typedef {import("./chat.js").Turn} Turn
 */

const name = "shardlm";
const version = 1;
const otherTabs = new BroadcastChannel(name);

/** @type {Promise<IDBDatabase>} */
const database = new Promise((resolve, reject) => {
  const request = indexedDB.open(name, version);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("turns", { keyPath: ["chat", "id"] });
  };
  request.onsuccess = () => {
    // Or this tab would keep a newer page from migrating.
    request.result.onversionchange = () => request.result.close();
    resolve(request.result);
  };
  request.onerror = () => reject(request.error);
});

/**
 * @template Result
 * @param {IDBTransactionMode} mode
 * @param {(chats: IDBObjectStore, turns: IDBObjectStore) => Result} work
 * @returns {Promise<Result>}
 */
async function transact(mode, work) {
  const transaction = (await database).transaction(["chats", "turns"], mode);
  const result = work(transaction.objectStore("chats"), transaction.objectStore("turns"));
  // At once, as the page may be closing.
  transaction.commit();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/**
 * An array sorts after every string.
 * @param {string} chat
 */
function turnsOf(chat) {
  return IDBKeyRange.bound([chat], [chat, []]);
}

/** @returns {Promise<Header[]>} */
export async function readHeaders() {
  return (await transact("readonly", (chats) => chats.getAll())).result;
}

/**
 * @param {string} id
 * @returns {Promise<{header: Header | undefined, turns: Turn[]}>}
 */
export async function readChat(id) {
  const [header, turns] = await transact("readonly", (chats, turns) => [
    chats.get(id),
    turns.getAll(turnsOf(id)),
  ]);
  return { header: header.result, turns: turns.result };
}

/**
 * Each turn is a record of its own, so that two tabs can both add to a chat.
 * @param {Header} header
 * @param {Turn[]} changed
 * @param {Turn[]} removed
 */
export async function writeChat(header, changed, removed) {
  await transact("readwrite", (chats, turns) => {
    chats.put(header);
    for (const turn of changed) turns.put(turn);
    for (const turn of removed) turns.delete([turn.chat, turn.id]);
  });
  otherTabs.postMessage(header.id);
}

/** @param {string} id */
export async function deleteChat(id) {
  await transact("readwrite", (chats, turns) => {
    chats.delete(id);
    turns.delete(turnsOf(id));
  });
  otherTabs.postMessage(id);
}

/** @param {(id: string) => unknown} listener */
export function onChangeInOtherTab(listener) {
  otherTabs.addEventListener("message", (event) => listener(event.data));
}

/** A short text that outlasts a reload, unless the browser allows the site no storage. */
export class Kept {
  /**
   * @param {"localStorage" | "sessionStorage"} area
   * @param {string} key
   */
  constructor(area, key) {
    this.area = area;
    this.key = `${name}.${key}`;
  }

  get() {
    try {
      return window[this.area].getItem(this.key) ?? "";
    } catch {
      return "";
    }
  }

  /** @param {string} text */
  set(text) {
    try {
      window[this.area].setItem(this.key, text);
    } catch {
      // The chats cannot be saved either, and a notice says so.
    }
  }
}
