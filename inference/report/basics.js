// What every part of the page uses: the videos, times as text, and helpers for the DOM.

const $ = (selector, parent = document) => parent.querySelector(selector);
const $$ = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const byStart = (events) => [...events].sort((a, b) => a.start - b.start);
const toMilliseconds = (seconds) => Math.round(1000 * seconds) / 1000;

/** An event's key identifies it within its video while its times, its sentence and its position change. */
const withKeys = (events) => events.map((event, key) => ({ ...event, key }));

/**
 * Each is {id, duration, address, status, written, fingerprint, drafts, references}, as html_report.py writes it.
 * `drafts` are the folder's events, which are a person's unless the status is "draft".
 * `written` has those of their sentences that a person has written or checked.
 */
const videos = JSON.parse($("#data").textContent);
for (const video of videos) video.drafts = withKeys(video.drafts);

/** Writes 65.5 as 1:05.50, and 3665.5 as 1:01:05.50. */
function formatTime(seconds) {
  const hundredths = Math.round(100 * Math.max(seconds, 0));
  const minutes = Math.floor(hundredths / 6000);
  const rest = ((hundredths % 6000) / 100).toFixed(2).padStart(5, "0");
  if (minutes < 60) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}

/** Reads 65.5, 65,5, 1:05.5 or 0:01:05.5 as seconds. Any other text gives NaN. */
function parseTime(text) {
  const time = text.trim().replace(",", ".");
  if (!/^(\d+(:[0-5]?\d){0,2}(\.\d*)?|\.\d+)$/.test(time)) return NaN;
  return time.split(":").reduce((seconds, part) => 60 * seconds + Number(part), 0);
}

/** Creates an element. Strings among its children become text, and are never parsed as HTML. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/**
 * Gives `parent` one child for each event, in order. Children are reused, and the one with the focus is
 * never moved, so that redrawing does not interrupt typing, dragging or a click that has begun.
 * An edit makes a new object of an event, so `update` is called only for the events that changed.
 */
function drawEvents(parent, events, create, update) {
  const nodes = new Map([...parent.children].map((node) => [Number(node.dataset.key), node]));
  const keys = new Set(events.map((event) => event.key));
  for (const [key, node] of nodes) if (!keys.has(key)) node.remove();
  let next = parent.firstElementChild;
  for (const event of events) {
    const node = nodes.get(event.key) ?? create();
    while (node !== next && node.contains(document.activeElement)) {
      next = next.nextElementSibling;
      parent.append(next.previousElementSibling);
    }
    if (node === next) next = node.nextElementSibling;
    else parent.insertBefore(node, next);
    if (node.event === event) continue;
    node.event = event;
    Object.assign(node.dataset, { key: event.key, start: event.start, end: event.end });
    update(node, event);
  }
}

/** Gives a class to the one child of `parent` that shows the event, and takes it from any other. */
function markEvent(parent, className, event) {
  for (const node of parent.children) node.classList.toggle(className, node.event === event);
}

let messageTimer;

/** Shows a message at the foot of the page for a few seconds. */
function say(text) {
  $("#message").textContent = text;
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => ($("#message").textContent = ""), 3000 + 50 * text.length);
}
