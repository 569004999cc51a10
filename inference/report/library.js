// The list of videos, and the search through their ids, captions and references.

const STATUS_NAMES = { draft: "Draft", corrected: "Corrected", checked: "Checked", redrafted: "New drafts" };
const MOST_HITS_SHOWN = 3; // for each video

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
    const words = $("#search").value.normalize().match(/\S+/g) ?? [];
    const patterns = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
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
    const button = (event, className, ...children) =>
      element("button", { className, tabIndex: -1, onclick: () => this.onChoose(video, event) }, ...children);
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
      ...hits.slice(0, MOST_HITS_SHOWN).map((event) => {
        const origin = "key" in event ? "" : " reference";
        const time = element("small", {}, formatTime(event.start).slice(0, -3) + origin);
        return button(event, "hit", time, line("", event.sentence));
      }),
      hits.length > MOST_HITS_SHOWN ? element("small", {}, `and ${hits.length - MOST_HITS_SHOWN} more`) : "",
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
    return this.#words.every((word) => word.test(text.normalize()));
  }

  /** The video's events that match the query, or else its references' events that do. */
  #hits(video) {
    if (!this.#words.length) return [];
    const matching = (events) => events.filter((event) => this.#matches(event.sentence));
    const own = matching(this.#corrections.events(video));
    return own.length ? own : matching(video.references.flat());
  }

  /** The text in pieces, with the query's words highlighted. */
  #marked(text) {
    if (!this.#words.length) return [text];
    const pieces = text.normalize().split(this.#anyWord);
    return pieces.map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece));
  }
}
