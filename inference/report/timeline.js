// The timeline: an axis to move the playhead on, the events with boundaries to drag, and the references.

const TICK_SECONDS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];
const TICK_PIXELS = 64; // the least room for a label
const DRAG_PIXELS = 3; // a press that moves less is a click
const MOST_ZOOM = 64;

class Timeline {
  /** Called with the bar that the user clicked on one of its handles, which cover most of a narrow bar. */
  onClick = () => {};

  #area = $(".timeline");
  #scroller = $(".scroller");
  #editor;
  #player;
  #zoom = 1;

  constructor(editor, player) {
    this.#editor = editor;
    this.#player = player;
    this.#area.addEventListener("pointerdown", (press) => {
      if (press.button !== 0) return;
      if (press.target.matches(".handle")) this.#dragBoundary(press);
      else if (!press.target.closest(".bar")) this.#scrub(press);
    });
    new ResizeObserver(() => this.#drawAxis()).observe(this.#scroller);
  }

  get #duration() {
    return this.#editor.video.duration;
  }

  /** Draws the editor's events. */
  draw() {
    const handle = (side) => element("span", { className: `handle ${side}` });
    this.#drawTrack($(".track.predicted"), this.#editor.events, () => [handle("start"), handle("end")]);
    markEvent($(".track.predicted"), "selected", this.#editor.selected);
  }

  /** Draws a track for each of `others`, which are {kind, events}. */
  drawOthers(others) {
    const tracks = others.map(({ kind, events }) => {
      const track = element("div", { className: `track ${kind}` });
      this.#drawTrack(track, withKeys(events), () => []);
      return track;
    });
    $("#other-tracks").replaceChildren(...tracks);
  }

  /** Moves the playhead, and scrolls a zoomed timeline to it if it is out of sight. */
  showTime(time) {
    $(".playhead").style.left = this.#percent(time);
    if (this.#zoom === 1) return;
    const x = (this.#area.clientWidth * time) / this.#duration;
    const { scrollLeft, clientWidth } = this.#scroller;
    if (x < scrollLeft || x > scrollLeft + clientWidth) this.#scroller.scrollLeft = x - clientWidth / 2;
  }

  /** Multiplies the timeline's width, around the playhead. A factor of 0 shows the whole video. */
  zoom(factor) {
    this.#zoom = clamp(this.#zoom * factor, 1, MOST_ZOOM);
    this.#area.style.width = `${100 * this.#zoom}%`;
    const x = (this.#area.clientWidth * this.#player.time) / this.#duration;
    this.#scroller.scrollLeft = x - this.#scroller.clientWidth / 2;
    $("[data-action=zoomOut]").disabled = this.#zoom === 1;
    $("[data-action=zoomIn]").disabled = this.#zoom === MOST_ZOOM;
    this.#drawAxis();
  }

  /** Each event takes the first lane in which it hides no other. */
  #drawTrack(track, events, handles) {
    const create = () =>
      element(
        "div",
        { className: "bar" },
        element("span", { className: "label", dir: "auto" }),
        ...handles(),
      );
    drawEvents(track, events, create, (bar, { start, end, sentence }) => {
      bar.style.marginLeft = this.#percent(start);
      bar.style.width = this.#percent(end - start);
      bar.title = bar.firstChild.textContent = sentence;
    });
    const laneEnds = [];
    for (const bar of track.children) {
      const free = laneEnds.findIndex((time) => time <= bar.event.start);
      const lane = free < 0 ? laneEnds.length : free;
      laneEnds[lane] = bar.event.end;
      if (bar.lane !== lane) bar.style.gridRow = (bar.lane = lane) + 1;
    }
  }

  #drawAxis() {
    const least = (TICK_PIXELS * this.#duration) / Math.max(this.#area.clientWidth, TICK_PIXELS);
    const step = TICK_SECONDS.find((seconds) => seconds >= least) ?? 3600 * Math.ceil(least / 3600);
    const ticks = Array.from({ length: Math.ceil((this.#duration - least / 2) / step) }, (_, index) => {
      const tick = element("span", {}, formatTime(index * step).slice(0, step < 1 ? -1 : -3));
      tick.style.left = this.#percent(index * step);
      return tick;
    });
    $(".axis").replaceChildren(...ticks);
  }

  #scrub(press) {
    const seek = (pointer) => this.#player.seek(this.#timeAt(pointer));
    seek(press);
    this.#followPointer(press, seek);
  }

  /** The player shows the frame at the boundary while it moves. */
  #dragBoundary(press) {
    const side = press.target.matches(".start") ? "start" : "end";
    const bar = press.target.parentNode;
    this.#editor.select(bar.event.key);
    const offset = this.#editor.selected[side] - this.#timeAt(press);
    const moveTo = this.#editor.grabBoundary(side, { alone: press.altKey });
    let isDragging = false;
    const onMove = (pointer) => {
      isDragging ||= Math.abs(pointer.clientX - press.clientX) >= DRAG_PIXELS;
      if (!isDragging) return;
      this.#player.pause();
      moveTo(Math.round(100 * (this.#timeAt(pointer) + offset)) / 100);
      this.#player.seek(this.#editor.selected[side]);
    };
    this.#followPointer(press, onMove, () => isDragging || this.onClick(bar));
  }

  /** The whole area captures the pointer, because a bar may be redrawn while the pointer is down. */
  #followPointer(press, onMove, onUp) {
    this.#area.setPointerCapture(press.pointerId);
    this.#area.onpointermove = onMove;
    this.#area.onpointerup = this.#area.onpointercancel = ({ type }) => {
      this.#area.onpointermove = this.#area.onpointerup = this.#area.onpointercancel = null;
      if (type === "pointerup") onUp?.();
    };
  }

  #timeAt(pointer) {
    const { left, width } = this.#area.getBoundingClientRect();
    return (this.#duration * (pointer.clientX - left)) / width;
  }

  #percent(seconds) {
    return `${(100 * seconds) / this.#duration}%`;
  }
}
