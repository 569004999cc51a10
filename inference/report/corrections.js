// The user's corrections: keeping them in the browser, undoing them, and writing and reading them as a file.

const sameEvents = (some, others) =>
  some.length === others.length &&
  some.every((event, index) => ["start", "end", "sentence"].every((f) => event[f] === others[index][f]));

/**
 * A video that the user has edited or checked has a record, {id, duration, fingerprint, events, checked}.
 * The fingerprint is that of the drafts which the user started from.
 */
class Corrections {
  /** Called with the video after each change, or with nothing when many may have changed. */
  onChange = () => {};

  // Pages on disk may all share one localStorage, so the keys name the page's path. The 1 is their version.
  #prefix = `eventcap-report 1 ${location.pathname} `;
  #records = new Map();
  #unsaved = new Set(); // the keys whose last change the browser refused to store
  #readable = true;
  #undo = []; // each step is a Map from keys to the records that they had before it
  #redo = [];
  #gesture = null;

  constructor() {
    try {
      for (const key of Object.keys(localStorage)) this.#load(key);
    } catch {
      this.#readable = false;
    }
    // Another tab has changed a record. Undoing an older step here would overwrite that change.
    addEventListener("storage", ({ key }) => {
      if (key === null)
        for (const [each, record] of this.#records) this.#store(each, record); // all cleared
      else if (key.startsWith(this.#prefix)) this.#load(key);
      else return;
      this.#undo = this.#undo.filter((step) => !step.has(key));
      this.#redo = this.#redo.filter((step) => !step.has(key));
      this.onChange();
    });
  }

  get areStored() {
    return this.#readable && this.#unsaved.size === 0;
  }

  get wouldBeLost() {
    return [...this.#unsaved].some((key) => this.#records.has(key));
  }

  get canUndo() {
    return this.#undo.length > 0;
  }

  get canRedo() {
    return this.#redo.length > 0;
  }

  events(video) {
    return this.#record(video)?.events ?? video.drafts;
  }

  isChecked(video) {
    return this.#record(video)?.checked ?? false;
  }

  isEdited(video) {
    return !sameEvents(this.events(video), video.drafts);
  }

  /** One of draft, corrected, checked and redrafted: the drafts changed after the user worked on them. */
  status(video) {
    const record = this.#record(video);
    if (!record) return "draft";
    if (record.fingerprint !== video.fingerprint && this.isEdited(video)) return "redrafted";
    return record.checked ? "checked" : "corrected";
  }

  /** The records of videos that the page no longer has. */
  orphans() {
    const keys = new Set(videos.map((video) => this.#key(video)));
    return [...this.#records].filter(([key]) => !keys.has(key)).map(([, record]) => record);
  }

  /** Changes fields of a video's record. Successive changes with one `gesture` are undone together. */
  change(video, fields, gesture = null) {
    const before = this.#record(video) ?? this.#newRecord(video);
    const after = { ...before, ...fields };
    after.events = byStart(after.events);
    if (JSON.stringify(after) === JSON.stringify(before)) return;
    const isDraft = !after.checked && sameEvents(after.events, video.drafts);
    this.#commit(new Map([[this.#key(video), isDraft ? undefined : after]]), gesture);
    this.onChange(video);
  }

  endGesture() {
    this.#gesture = null;
  }

  /** Forgets the user's work on these videos or orphans. */
  discard(some) {
    this.#commit(new Map(some.map((video) => [this.#key(video), undefined])));
    this.onChange();
  }

  /** Undoes a step, and returns a video that it changed. */
  undo() {
    return this.#travel(this.#undo, this.#redo);
  }

  redo() {
    return this.#travel(this.#redo, this.#undo);
  }

  /** The annotations of these videos or orphans, in ActivityNet's layout. */
  toAnnotations(some) {
    const entries = some.map((video) => {
      const events = this.events(video);
      const entry = {
        duration: video.duration,
        timestamps: events.map(({ start, end }) => [start, end].map((t) => clamp(t, 0, video.duration))),
        sentences: events.map((event) => event.sentence.trim()),
        ...(this.#record(video) ? {} : { model_labelled: true }),
      };
      return `${JSON.stringify(video.id)}: ${JSON.stringify(entry)}`;
    });
    return `{\n${entries.join(",\n")}\n}\n`;
  }

  /** Takes the corrections from a downloaded file, all of them or none, and counts what became of them. */
  loadAnnotations(text) {
    const entries = new Map(Object.entries(JSON.parse(text)));
    for (const [id, entry] of entries) {
      if (!isAnnotation(entry)) throw new Error(`${id} needs a duration, and a sentence for each time in it`);
      if (entry.model_labelled) entries.delete(id);
    }
    const step = new Map();
    let replaced = 0;
    for (const video of videos) {
      const entry = entries.get(video.id);
      if (!entry || Math.abs(entry.duration - video.duration) > 1) continue;
      const events = byStart(
        withKeys(entry.timestamps.map(([start, end], i) => ({ start, end, sentence: entry.sentences[i] }))),
      );
      if (this.#record(video) && !sameEvents(events, this.events(video))) replaced += 1;
      step.set(this.#key(video), { ...this.#newRecord(video), events, checked: true });
    }
    if (step.size) this.#commit(step);
    this.onChange();
    return { loaded: step.size, replaced, unknown: entries.size - step.size };
  }

  /** A video of another length is another video, even if it has taken over the id. */
  #key(video) {
    return `${this.#prefix}${Math.round(video.duration)} ${JSON.stringify(video.id)}`;
  }

  #record(video) {
    return this.#records.get(this.#key(video));
  }

  #newRecord({ id, duration, fingerprint, drafts }) {
    return { id, duration, fingerprint, events: drafts, checked: false };
  }

  #commit(step, gesture = null) {
    const reverse = this.#apply(step);
    if (gesture === null || gesture !== this.#gesture) this.#undo.push(reverse);
    this.#gesture = gesture;
    this.#redo = [];
  }

  #travel(from, to) {
    const step = from.pop();
    if (!step) return undefined;
    to.push(this.#apply(step));
    this.endGesture();
    this.onChange();
    return videos.find((video) => step.has(this.#key(video)));
  }

  /** Stores a step's records, and returns the step that reverses it. */
  #apply(step) {
    const reverse = new Map([...step.keys()].map((key) => [key, this.#records.get(key)]));
    for (const [key, record] of step) this.#store(key, record);
    return reverse;
  }

  #store(key, record) {
    if (record) this.#records.set(key, record);
    else this.#records.delete(key);
    try {
      if (record) localStorage.setItem(key, JSON.stringify(record));
      else localStorage.removeItem(key);
      this.#unsaved.delete(key);
    } catch {
      this.#unsaved.add(key); // storage is full or forbidden, and the page says so
    }
  }

  #load(key) {
    if (!key.startsWith(this.#prefix)) return;
    const record = JSON.parse(localStorage.getItem(key));
    if (record) this.#records.set(key, record);
    else this.#records.delete(key);
  }
}

function isAnnotation(entry) {
  const { duration, timestamps, sentences } = entry ?? {};
  const isSpan = (span) =>
    Array.isArray(span) &&
    span.length === 2 &&
    span.every(Number.isFinite) &&
    0 <= span[0] &&
    span[0] <= span[1] &&
    span[1] <= duration;
  return (
    Number.isFinite(duration) &&
    Array.isArray(timestamps) &&
    timestamps.every(isSpan) &&
    Array.isArray(sentences) &&
    sentences.every((sentence) => typeof sentence === "string") &&
    timestamps.length === sentences.length
  );
}
