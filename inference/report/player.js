// The page's one player. It keeps the playhead's time itself, since a video may have nothing to play.

class Player {
  /** Called whenever the playhead moves. */
  onTime = () => {};
  time = 0;

  #media = $("#player video");
  #problem = $("#player p");
  #video;
  #stopAt = Infinity;
  #frame;

  constructor() {
    for (const name of ["play", "pause", "emptied", "error"]) {
      this.#media.addEventListener(name, () => this.#showState());
    }
    for (const name of ["play", "timeupdate"]) this.#media.addEventListener(name, () => this.#follow());
    this.#media.addEventListener("pause", () => this.#media.paused && (this.#stopAt = Infinity));
  }

  get canPlay() {
    return Boolean(this.#video.address) && !this.#media.error;
  }

  open(video) {
    this.#video = video;
    if (video.address) this.#media.src = video.address;
    else this.#media.removeAttribute("src");
    this.#media.load();
    $("#player").hidden = !video.address;
    this.#showState();
    this.seek(0);
  }

  seek(time) {
    this.#stopAt = Infinity;
    this.time = clamp(time, 0, this.#video.duration);
    if (this.canPlay) this.#media.currentTime = this.time;
    this.onTime();
  }

  /** Plays an event, and stops at its end so that the user sees where that is. */
  play({ start, end }) {
    this.seek(start);
    this.#stopAt = end;
    this.#resume();
  }

  pause() {
    this.#media.pause();
  }

  toggle() {
    if (this.#media.paused) this.#resume();
    else this.pause();
  }

  #resume() {
    if (this.canPlay) this.#media.play().catch(() => {}); // a real failure raises the error event too
  }

  /** Browsers report the time only a few times a second, so a playing video is asked at every frame. */
  #follow() {
    cancelAnimationFrame(this.#frame);
    if (!this.canPlay) return;
    this.time = Math.min(toMilliseconds(this.#media.currentTime), this.#video.duration);
    if (this.time >= this.#stopAt) {
      this.pause();
      this.seek(this.#media.seeking ? this.time : this.#stopAt); // the user may have jumped past the end
    }
    this.onTime();
    if (!this.#media.paused) this.#frame = requestAnimationFrame(() => this.#follow());
  }

  #showState() {
    const button = $("[data-action=play]");
    button.disabled = !this.canPlay;
    $("use", button).setAttribute("href", this.#media.paused || !this.canPlay ? "#icon-play" : "#icon-pause");
    this.#problem.hidden = !this.#media.error;
    const { address } = this.#video;
    this.#problem.textContent = `The video cannot be played. It should be at ${address}, from this page.`;
  }
}
