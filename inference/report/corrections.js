// The user's corrections: keeping them in the browser, undoing them, and writing and reading them as a file.

const sameEvents = (some, others) =>
  some.length === others.length &&
  some.every((event, index) => ["start", "end", "sentence"].every((f) => event[f] === others[index][f]));

/** The events as a download has them. */
const toDownload = (events, duration) =>
  events.map(({ start, end, sentence }) => ({
    start: clamp(start, 0, duration),
    end: clamp(end, 0, duration),
    sentence: sentence.trim(),
  }));

/**
 * A video that the user has edited or checked has a record, {id, duration, fingerprint, events, checked}.
 * The fingerprint is that of the folder's events which the user started from.
 */
class Corrections {
  /** Called with the video after each change, or with nothing when many may have changed. */
  onChange = () => {};

  // Pages may share one localStorage, and even one path, so the keys name the path and the project.
  // The number is the keys' version. Those of version 1 name no project.
  #prefix = `eventcap-report 2 ${location.pathname} ${document.body.dataset.project} `;
  #sharedPrefix = `eventcap-report 1 ${location.pathname} `;
  #records = new Map();
  #unsaved = new Set(); // the keys whose last change the browser refused to store
  #readable = true;
  #undo = []; // each step is a Map from keys to the records that they had before it
  #redo = [];
  #gesture = null;

  constructor() {
    try {
      for (const key of Object.keys(localStorage)) this.#load(key);
      for (const key of Object.keys(localStorage)) this.#adopt(key);
    } catch {
      this.#readable = false;
    }
    // A record that has reached the folder would only hide later edits to captions.json.
    for (const video of videos) if (this.#isInFolder(video)) this.#store(this.#key(video), undefined);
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
    return this.#record(video)?.checked ?? video.status === "checked";
  }

  isEdited(video) {
    return !sameEvents(this.events(video), video.drafts);
  }

  /** One of draft, edited, checked and redrafted: the folder's events changed after the user's work. */
  status(video) {
    const record = this.#record(video);
    if (!record) return video.status;
    if (record.fingerprint !== video.fingerprint && this.isEdited(video)) return "redrafted";
    return record.checked ? "checked" : "edited";
  }

  /** The records of videos that the page no longer has. */
  orphans() {
    const keys = new Set(videos.map((video) => this.#key(video)));
    return [...this.#records].filter(([key]) => !keys.has(key)).map(([, record]) => record);
  }

  /** Changes fields of a video's record. Successive changes with one `gesture` are undone together. */
  change(video, fields, gesture = null) {
    const before = this.#record(video) ?? this.#newRecord(video);
    const fingerprint = this.isEdited(video) ? before.fingerprint : video.fingerprint;
    const after = { ...before, fingerprint, ...fields };
    after.events = byStart(after.events);
    if (JSON.stringify(after) === JSON.stringify(before)) return;
    const isUnchanged =
      after.checked === (video.status === "checked") && sameEvents(after.events, video.drafts);
    this.#commit(new Map([[this.#key(video), isUnchanged ? undefined : after]]), gesture);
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
      const events = toDownload(this.events(video), video.duration);
      const entry = {
        duration: video.duration,
        timestamps: events.map(({ start, end }) => [start, end]),
        sentences: events.map((event) => event.sentence),
        ...(this.status(video) === "draft" ? { model_labelled: true } : { checked: this.isChecked(video) }),
        ...(this.status(video) === "draft" || this.isChecked(video) ? {} : { drafts: this.#unread(video) }),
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
      const loaded = entry.timestamps.map(([start, end], i) => ({ start, end, sentence: entry.sentences[i] }));
      for (const event of loaded) if (entry.drafts?.includes(event.sentence)) event.confidence = null;
      const events = byStart(withKeys(loaded));
      if (this.#record(video) && !sameEvents(events, this.events(video))) replaced += 1;
      // In a file without states, a video that has no edit can only have been checked.
      const checked = Boolean(entry.checked ?? sameEvents(events, toDownload(video.drafts, video.duration)));
      step.set(this.#key(video), { ...this.#newRecord(video), events, checked });
    }
    if (step.size) this.#commit(step);
    this.onChange();
    return { loaded: step.size, replaced, unknown: entries.size - step.size };
  }

  /** The sentences that are still the model's. An event has a confidence until the user edits it. */
  #unread(video) {
    const { drafts = [], written = [] } = video; // an orphan has neither
    const inFolder = new Set(drafts.map((event) => event.sentence.trim()));
    return this.events(video)
      .filter((event) => "confidence" in event || inFolder.has(event.sentence.trim()))
      .map((event) => event.sentence.trim())
      .filter((sentence) => !written.includes(sentence));
  }

  /** A video of another length is another video, even if it has taken over the id. */
  #key(video) {
    return `${this.#prefix}${Math.round(video.duration)} ${JSON.stringify(video.id)}`;
  }

  #record(video) {
    return this.#records.get(this.#key(video));
  }

  #newRecord({ id, duration, fingerprint, drafts, status }) {
    return { id, duration, fingerprint, events: drafts, checked: status === "checked" };
  }

  #isInFolder(video) {
    const record = this.#record(video);
    if (!record || video.status === "draft" || record.checked !== (video.status === "checked")) return false;
    const events = toDownload(record.events, video.duration).filter((event) => event.sentence);
    return sameEvents(events, video.drafts);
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
    const isShared = () => localStorage.getItem(this.#sharedPrefix + key.slice(this.#prefix.length));
    if (record) this.#records.set(key, record);
    else this.#records.delete(key);
    try {
      if (record) localStorage.setItem(key, JSON.stringify(record));
      else if (isShared()) localStorage.setItem(key, "null"); // which hides the shared record here
      else localStorage.removeItem(key);
      this.#unsaved.delete(key);
    } catch {
      this.#unsaved.add(key); // storage is full or forbidden, and the page says so
    }
  }

  /**
   * Shows a record of version 1, unless this project has its own. It moves to this project if it was made
   * from these very drafts. Otherwise it may be another project's, and stays where it is.
   */
  #adopt(sharedKey) {
    if (!sharedKey.startsWith(this.#sharedPrefix)) return;
    const key = this.#prefix + sharedKey.slice(this.#sharedPrefix.length);
    if (localStorage.getItem(key)) return;
    const record = JSON.parse(localStorage.getItem(sharedKey));
    this.#records.set(key, record);
    if (!videos.some(({ id, fingerprint }) => id === record.id && fingerprint === record.fingerprint)) return;
    this.#store(key, record);
    if (!this.#unsaved.delete(key)) localStorage.removeItem(sharedKey);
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
