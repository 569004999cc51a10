// The open video's events: the list in which they are typed, and every way to change them.

const SHORTEST_EVENT = 0.05; // seconds
const NEW_EVENT = 5; // seconds, unless the video is short or another event starts sooner

class Editor {
  /** Called when another event is selected. */
  onSelect = () => {};
  video;

  #list = $("#events");
  #corrections;
  #player;
  #selectedKey;
  #followedKey; // of the event that the playhead was last in

  constructor(corrections, player) {
    this.#corrections = corrections;
    this.#player = player;
    const selectRow = ({ target }) => {
      const row = target.closest(".event");
      if (row) this.select(Number(row.dataset.key));
    };
    this.#list.addEventListener("focusin", selectRow);
    this.#list.addEventListener("click", selectRow);
    this.#list.addEventListener("focusout", () => corrections.endGesture());
    this.#list.addEventListener("input", ({ target }) => {
      if (target.matches("textarea")) this.#update(this.#eventOf(target), { sentence: target.value }, target);
    });
    this.#list.addEventListener("change", ({ target }) => target.matches("input") && this.#readTime(target));
    this.#list.addEventListener("keydown", (press) => this.#onKey(press));
  }

  get events() {
    return this.#corrections.events(this.video);
  }

  get selected() {
    return this.events.find((event) => event.key === this.#selectedKey);
  }

  open(video) {
    if (this.#list.contains(document.activeElement)) $("main").focus({ preventScroll: true });
    this.video = video;
    this.#selectedKey = this.events[0]?.key;
    this.#followedKey = undefined;
    this.#list.replaceChildren();
  }

  draw() {
    const areRanked = this.video.drafts.some((event) => event.confidence !== 1); // 1 stands for no estimate
    const create = () => $("#event-row").content.firstElementChild.cloneNode(true);
    drawEvents(this.#list, this.events, create, (row, event) => {
      const sentence = $("textarea", row);
      if (sentence.value !== event.sentence) sentence.value = event.sentence;
      sentence.parentNode.dataset.text = event.sentence;
      for (const input of $$("input", row)) input.value = input.defaultValue = formatTime(event[input.name]);
      $(".confidence", row).textContent = (areRanked && event.confidence?.toFixed(2)) || "";
    });
    markEvent(this.#list, "selected", this.selected);
    $("#no-events").hidden = this.events.length > 0;
  }

  select(key) {
    if (key === this.#selectedKey) return;
    this.#selectedKey = key;
    this.onSelect();
  }

  /** Selects the event that the playhead enters, and scrolls the list to it, unless the user is typing. */
  follow(time) {
    if (document.activeElement.matches("#events :is(input, textarea)")) return;
    const { events, selected } = this;
    const isInSelected = selected && selected.start <= time && time <= selected.end;
    const event = isInSelected ? selected : events.findLast(({ start, end }) => start <= time && time < end);
    if (event?.key === this.#followedKey) return;
    this.#followedKey = event?.key;
    if (!event || isInSelected) return;
    this.select(event.key);
    this.scrollToSelected();
  }

  /**
   * Scrolls only the list, since on a phone scrolling the page would take the video out of sight. Rows get
   * their true heights as they come into view, so it does so again for a few frames.
   */
  scrollToSelected(frames = 4) {
    for (const box of [this.#list, $("#columns")]) {
      const row = $(".selected", this.#list)?.getBoundingClientRect();
      const { top, bottom } = box.getBoundingClientRect();
      if (row?.top < top || row?.bottom > Math.min(bottom, innerHeight)) box.scrollTop += row.top - top - 2;
    }
    if (frames) requestAnimationFrame(() => this.scrollToSelected(frames - 1));
  }

  /** Selects an event, and gives its row the focus. */
  reveal(key, options) {
    this.select(key);
    $(".selected", this.#list)?.focus(options);
  }

  /** Goes to the event before (-1) or after (1) the selected one. */
  step(direction) {
    const index = clamp(this.events.indexOf(this.selected) + direction, 0, this.events.length - 1);
    if (index < 0) return;
    this.reveal(this.events[index].key);
    this.#player.seek(this.selected.start);
  }

  editSentence() {
    const sentence = $(".selected textarea", this.#list);
    sentence?.focus();
    sentence?.setSelectionRange(sentence.value.length, sentence.value.length);
  }

  add() {
    const { duration } = this.video;
    const length = Math.min(NEW_EVENT, duration / 4);
    const start = this.#player.time < duration - SHORTEST_EVENT ? this.#player.time : duration - length;
    const next = this.events.find((event) => event.start > start + SHORTEST_EVENT);
    const end = Math.min(start + length, next?.start ?? duration);
    this.#insert({ start: toMilliseconds(start), end: toMilliseconds(end), sentence: "" }, this.events);
  }

  /** Splits the event under the playhead there, or else the selected event in its middle. */
  split() {
    const { time } = this.#player;
    const hasRoom = (event, at) => event && Math.min(at - event.start, event.end - at) >= SHORTEST_EVENT;
    const event = [this.selected, ...this.events].find((each) => hasRoom(each, time)) ?? this.selected;
    if (!event) return say("Select an event to split.");
    const at = toMilliseconds(hasRoom(event, time) ? time : (event.start + event.end) / 2);
    if (!hasRoom(event, at)) return say("The event is too short to split.");
    const shortened = this.events.map((each) => (each === event ? edited(event, { end: at }) : each));
    this.#insert({ start: at, end: event.end, sentence: event.sentence }, shortened);
  }

  remove() {
    const index = this.events.indexOf(this.selected);
    if (index < 0) return;
    const events = this.events.filter((event) => event !== this.selected);
    this.#corrections.change(this.video, { events });
    this.reveal((events[index] ?? events.at(-1))?.key);
    say("Deleted the event. Undo brings it back.");
  }

  /** Sets an event's "start" or "end", or says why it cannot be there. */
  setBoundary(event, side, time, gesture) {
    if (!event) return say("Select an event first.");
    const { duration } = this.video;
    // The duration as the page shows it may have been rounded up.
    if (time > duration + 0.01) return say(`The video ends at ${formatTime(duration)}.`);
    const fields = { [side]: clamp(toMilliseconds(time), 0, duration) };
    const { start, end } = { ...event, ...fields };
    if (start < end) this.#update(event, fields, gesture);
    else if (side === "start") say(`The event ends at ${formatTime(end)}, so it must start before that.`);
    else say(`The event starts at ${formatTime(start)}, so it must end after that.`);
  }

  /**
   * Returns a function that drags the selected event's "start" or "end" to a time. Unless it goes `alone`,
   * the neighbours that touch it there keep touching it.
   */
  grabBoundary(side, { alone }) {
    const { video, events, selected } = this;
    const opposite = side === "start" ? "end" : "start";
    const sides = new Map(
      events
        .filter((event) => !alone && event[opposite] === selected[side])
        .map((event) => [event, opposite]),
    ).set(selected, side);
    let [least, most] = [0, video.duration];
    for (const [event, moving] of sides) {
      if (moving === "end") least = Math.max(least, event.start + SHORTEST_EVENT);
      else most = Math.min(most, event.end - SHORTEST_EVENT);
    }
    const gesture = Symbol("drag");
    return (time) => {
      if (least > most) return;
      const at = toMilliseconds(clamp(time, least, most));
      const moved = events.map((event) =>
        sides.has(event) ? edited(event, { [sides.get(event)]: at }) : event,
      );
      this.#corrections.change(video, { events: moved }, gesture);
    };
  }

  #insert(fields, events) {
    const key = Math.max(-1, ...events.map((event) => event.key)) + 1;
    this.#player.pause();
    this.#corrections.change(this.video, { events: [...events, { ...fields, key }] });
    this.select(key);
    this.editSentence();
  }

  #update(event, fields, gesture) {
    const events = this.events.map((each) => (each === event ? edited(event, fields) : each));
    this.#corrections.change(this.video, { events }, gesture);
  }

  #eventOf(field) {
    return this.events.find((event) => event.key === Number(field.closest(".event").dataset.key));
  }

  /** Takes the time that is typed in a field, plus `change` seconds. A refused time is put back. */
  #readTime(input, change = 0) {
    const event = this.#eventOf(input);
    if (!event || (!change && input.value === formatTime(event[input.name]))) return;
    const time = parseTime(input.value) + change;
    if (Number.isNaN(time)) say(`“${input.value}” is not a time. Type seconds, as in 65.5, or 1:05.5.`);
    else this.setBoundary(event, input.name, time, change ? input : null);
    input.value = formatTime(this.#eventOf(input)[input.name]);
    this.#player.seek(this.#eventOf(input)[input.name]);
  }

  #onKey(press) {
    const { target, key } = press;
    if (!target.matches("input, textarea") || press.isComposing) return;
    const direction = { ArrowUp: 1, ArrowDown: -1 }[key];
    if (key === "Enter" || key === "Escape") target.closest(".event").focus();
    else if (direction && target.matches("input"))
      this.#readTime(target, direction * (press.shiftKey ? 1 : 0.1));
    else return;
    press.preventDefault();
  }
}

/** The event with some fields changed. The model's confidence does not apply to the result. */
function edited({ confidence, ...event }, fields) {
  return { ...event, ...fields };
}

/** A column of events that cannot be edited: a reference, or the new drafts of a corrected video. */
function readOnlyColumn({ title, kind, events }) {
  const list = element("div", {});
  const create = () => element("button", { className: "event" });
  drawEvents(list, withKeys(events), create, (row, { start, end, sentence }) =>
    row.append(
      element("span", { className: "facts" }, `${formatTime(start)} – ${formatTime(end)}`),
      element("span", { className: "sentence", dir: "auto" }, sentence),
    ),
  );
  const content = events.length ? list : element("p", {}, "There are no events.");
  return element("section", { className: kind }, element("h3", {}, title), content);
}
