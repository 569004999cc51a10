// The list of videos, and the search through their ids, captions and references.

const STATUS_NAMES = { draft: "Draft", edited: "Edited", checked: "Checked", redrafted: "New drafts" };
const FIRST_HITS = 3; // shown for each video, until the user asks for all
// Accents, and the optional vowel marks of Hebrew and Arabic. Other marks make another letter.
const ACCENTS = "[\\u0300-\\u036f\\u0591-\\u05c7\\u064b-\\u065f]";
const STROKED_LETTERS = { d: "[dđ]", i: "[iı]", l: "[lł]", o: "[oø]" }; // NFD leaves these whole

/** A pattern that finds a word, with any accents or none, in text that is normalised to NFD. */
function searchPattern(word) {
  const letters = [...word.toLowerCase().normalize("NFD").replace(new RegExp(ACCENTS, "g"), "")];
  const escaped = (letter) => STROKED_LETTERS[letter] ?? letter.replace(/[\\^$.*+?()[\]{}|]/, "\\$&");
  return letters.map((letter) => `${escaped(letter)}${ACCENTS}*`).join("");
}

class Library {
  /** Called with the video that the user chose, and the event that the search found in it, if any. */
  onChoose = () => {};

  #corrections;
  #items = new Map(); // from each listed video to its element
  #inView = new Set(); // only these videos' elements are filled, which keeps a search of thousands quick
  #observer = new IntersectionObserver((entries) => this.#onScroll(entries), {
    root: $("#videos"),
    rootMargin: "100%",
  });
  #words = []; // a pattern for each word of the query
  #anyWord;
  #current;

  constructor(corrections) {
    this.#corrections = corrections;
    for (const field of [$("#search"), $("#filter")]) {
      field.addEventListener("input", () => {
        $("nav").classList.add("open");
        this.draw();
      });
    }
    $("#search").addEventListener("keydown", (press) => {
      if (press.key !== "Enter" || press.isComposing) return;
      press.preventDefault();
      this.#choose([...this.#items.keys()][0]);
    });
  }

  /** Lists the videos that match. The list then stays as it is while they are corrected. */
  draw() {
    const patterns = ($("#search").value.match(/\S+/g) ?? []).map(searchPattern).filter(Boolean);
    this.#words = patterns.map((pattern) => new RegExp(pattern, "iu"));
    this.#anyWord = new RegExp(`(${patterns.join("|")})`, "iu");
    const statuses = $("#filter").value;
    const listed = videos.filter(
      (video) =>
        (!statuses || statuses.split(" ").includes(this.#corrections.status(video))) &&
        (this.#matches(video.id) || this.#hits(video).length),
    );
    this.#items = new Map(listed.map((video) => [video, element("div", { className: "video", video })]));
    this.#inView.clear();
    this.#observer.disconnect();
    for (const item of this.#items.values()) this.#observer.observe(item);
    $("#videos").replaceChildren(...this.#items.values());
    const share = listed.length < videos.length ? `${listed.length.toLocaleString("en")} of ` : "";
    $("#found").textContent = share + count(videos.length, "video");
  }

  update(video) {
    const item = this.#items.get(video);
    if (!item || !this.#inView.has(video)) return;
    const status = this.#corrections.status(video);
    const hits = this.#hits(video);
    const shown = item.showsAll ? hits : hits.slice(0, FIRST_HITS);
    const tabIndex = hits.length ? 0 : -1;
    const button = (event, className, ...children) =>
      element("button", { className, tabIndex, onclick: () => this.onChoose(video, event) }, ...children);
    const showAll = () => {
      item.showsAll = true;
      this.update(video);
      $$(".hit", item)[FIRST_HITS].focus();
    };
    const more = element("button", { className: "more", onclick: showAll }, `All ${hits.length} matches`);
    const line = (className, text) => element("span", { className, dir: "auto" }, ...this.#marked(text));
    const summary = this.#corrections
      .events(video)
      .map((event) => event.sentence)
      .join(" · ");
    item.replaceChildren(
      button(
        hits[0],
        "title",
        line("name", video.id),
        status === "draft" ? "" : element("span", { className: `badge ${status}` }, STATUS_NAMES[status]),
        hits.length ? "" : line("summary", summary.slice(0, 200) || "No captions"),
      ),
      ...shown.map((event) => {
        const origin = "key" in event ? "" : " reference";
        const time = element("small", {}, formatTime(event.start).slice(0, -3) + origin);
        return button(event, "hit", time, line("", event.sentence));
      }),
      hits.length > shown.length ? more : "",
    );
    item.ariaCurrent = String(video === this.#current);
  }

  setCurrent(video) {
    const previous = this.#current;
    this.#current = video;
    this.#items.get(previous)?.removeAttribute("aria-current");
    this.update(video);
    this.#items.get(video)?.scrollIntoView({ block: "nearest" });
  }

  /** Goes to the listed video before (-1) or after (1) the current one, which need not be listed itself. */
  step(direction) {
    const index = videos.indexOf(this.#current);
    const candidates = direction > 0 ? videos.slice(index + 1) : videos.slice(0, index).reverse();
    this.#choose(candidates.find((video) => this.#items.has(video)));
  }

  #choose(video) {
    if (video) this.onChoose(video, this.#hits(video)[0]);
    else say(this.#items.size ? "The list ends here." : "No video matches.");
  }

  #onScroll(entries) {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) this.#inView.add(target.video);
      else this.#inView.delete(target.video);
      this.update(target.video);
    }
  }

  #matches(text) {
    return this.#words.every((word) => word.test(text.normalize("NFD")));
  }

  /** The video's events that match the query, and then its references' events that do. */
  #hits(video) {
    if (!this.#words.length) return [];
    const events = [...this.#corrections.events(video), ...video.references.flat()];
    return events.filter((event) => this.#matches(event.sentence));
  }

  /** The text in pieces, with the query's words highlighted. */
  #marked(text) {
    if (!this.#words.length) return [text];
    const pieces = text.normalize("NFD").split(this.#anyWord).map((piece) => piece.normalize());
    return pieces.map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece));
  }
}
