// Joins the parts: what each button and key does, and what is drawn again after a change.

const corrections = new Corrections();
const player = new Player();
const editor = new Editor(corrections, player);
const library = new Library(corrections);
const timeline = videos.length ? new Timeline(editor, player) : null;

const button = (action) => $(`[data-action=${action}]`);
const doneVideos = () => videos.filter((video) => corrections.status(video) !== "draft");

/** What each button does, by its data-action. */
const ACTIONS = {
  play: () => player.toggle(),
  replay: () => editor.selected && player.play(editor.selected),
  add: () => editor.add(),
  split: () => editor.split(),
  remove: () => editor.remove(),
  startHere: () => editor.setBoundary(editor.selected, "start", player.time),
  endHere: () => editor.setBoundary(editor.selected, "end", player.time),
  zoomIn: () => timeline.zoom(2),
  zoomOut: () => timeline.zoom(1 / 2),
  undo: () => openVideo(corrections.undo()),
  redo: () => openVideo(corrections.redo()),
  previous: () => library.step(-1),
  next: () => library.step(1),
  check: () => corrections.change(editor.video, { checked: !corrections.isChecked(editor.video) }),
  keep: () => corrections.change(editor.video, { fingerprint: editor.video.fingerprint }),
  revert() {
    corrections.discard([editor.video]);
    say("These are the model's drafts. Undo brings your version back.");
  },
  list: () => $("nav").classList.toggle("open"),
  showRedrafted() {
    $("#search").value = "";
    $("#filter").value = "redrafted";
    library.draw();
    openVideo(videos.find((video) => corrections.status(video) === "redrafted"));
  },
  help: () => $("#help").showModal(),
  files: showDownloads,
  downloadDone: () => download("corrected.json", doneVideos()),
  downloadAll: () => download("annotations.json", videos),
  downloadOrphans: () => download("earlier-corrections.json", corrections.orphans()),
  discardOrphans() {
    corrections.discard(corrections.orphans());
    say("Discarded the corrections. Undo brings them back.");
  },
  chooseFile: () => $("#file").click(),
};

/** What each key does outside the fields. */
const KEYS = {
  " ": ACTIONS.play,
  arrowleft: (press) => player.seek(player.time - (press.shiftKey ? 0.1 : 1)),
  arrowright: (press) => player.seek(player.time + (press.shiftKey ? 0.1 : 1)),
  arrowup: () => editor.step(-1),
  arrowdown: () => editor.step(1),
  enter: () => editor.editSentence(),
  r: ACTIONS.replay,
  i: ACTIONS.startHere,
  o: ACTIONS.endHere,
  a: ACTIONS.add,
  s: ACTIONS.split,
  delete: ACTIONS.remove,
  backspace: ACTIONS.remove,
  c: ACTIONS.check,
  n: ACTIONS.next,
  p: ACTIONS.previous,
  "+": ACTIONS.zoomIn,
  "=": ACTIONS.zoomIn,
  "-": ACTIONS.zoomOut,
  "/": () => $("#search").select(),
  d: ACTIONS.files,
  "?": ACTIONS.help,
};

function openVideo(video) {
  if (!video || video === editor.video) return;
  say("");
  editor.open(video);
  player.open(video);
  library.setCurrent(video);
  timeline.zoom(0);
  drawVideo();
  $("#columns").scrollTop = 0;
  location.replace(`#${new URLSearchParams({ video: video.id })}`); // so that a reload comes back to it
}

function openLinkedVideo() {
  const id = new URLSearchParams(location.hash.slice(1)).get("video");
  openVideo(videos.find((video) => video.id === id) ?? editor.video ?? videos[0]);
}

function drawVideo() {
  const { video } = editor;
  const status = corrections.status(video);
  const others = video.references.map((events, index, all) => ({
    title: all.length > 1 ? `Reference ${index + 1}` : "Reference",
    kind: "reference",
    events: byStart(events),
  }));
  if (status === "redrafted")
    others.unshift({ title: "New drafts", kind: "redrafted", events: video.drafts });

  $("main h2").textContent = video.id;
  Object.assign($("#status"), { className: `badge ${status}`, textContent: STATUS_NAMES[status] });
  $("#choice").hidden = status !== "redrafted";
  button("revert").hidden = !corrections.isEdited(video);
  $("span", button("check")).textContent = corrections.isChecked(video) ? "Checked" : "Mark checked";
  button("check").ariaPressed = String(corrections.isChecked(video));
  $("#other-columns").replaceChildren(...others.map(readOnlyColumn));
  editor.draw();
  timeline.draw(others);
  drawTime();
}

function drawTime() {
  const { time } = player;
  $("#clock").textContent = `${formatTime(time)} / ${formatTime(editor.video.duration)}`;
  timeline.showTime(time);
  for (const node of $$("[data-start]")) {
    node.classList.toggle("now", Number(node.dataset.start) <= time && time < Number(node.dataset.end));
  }
}

function drawProgress() {
  const done = doneVideos();
  Object.assign($("#progress progress"), { max: videos.length, value: done.length });
  $("#progress span").textContent =
    `${done.length.toLocaleString("en")} of ${count(videos.length, "video")} done`;
  button("undo").disabled = !corrections.canUndo;
  button("redo").disabled = !corrections.canRedo;
  $("#unsaved").hidden = corrections.areStored;

  const notice = (id, { length }, text) => {
    $(id).hidden = !length;
    $(`${id} span`).textContent = `Your corrections of ${count(length, "video")} ${text}`;
  };
  const redrafted = done.filter((video) => corrections.status(video) === "redrafted");
  notice("#redrafted", redrafted, "are kept, but the drafts have changed since you made them.");
  notice(
    "#orphans",
    corrections.orphans(),
    "are set aside: the report has no video of that id and length any more.",
  );
}

function showDownloads() {
  const done = doneVideos().length;
  button("downloadDone").disabled = !done;
  $("span", button("downloadDone")).textContent = `corrected.json: ${count(done, "video")}`;
  $("span", button("downloadAll")).textContent =
    `annotations.json: ${count(videos.length, "video")}, ` +
    `with ${count(videos.length - done, "untouched draft")} marked as model-labelled`;
  $("#files").showModal();
}

function download(name, some) {
  const file = new Blob([corrections.toAnnotations(some)], { type: "application/json" });
  element("a", { href: URL.createObjectURL(file), download: name }).click();
  const blank = some.flatMap((video) => corrections.events(video)).filter((event) => !event.sentence.trim());
  if (blank.length) say(`${name} has ${count(blank.length, "event")} without a sentence.`);
}

async function loadFile({ target }) {
  const [file] = target.files;
  try {
    const { loaded, replaced, unknown } = corrections.loadAnnotations(await file.text());
    say(
      `Loaded the corrections of ${count(loaded, "video")}.` +
        (replaced ? ` They replace yours in ${count(replaced, "video")}, which Undo brings back.` : "") +
        (unknown ? ` Left out ${count(unknown, "video")} that this report does not have.` : ""),
    );
  } catch (error) {
    say(`Nothing was loaded from ${file.name}: ${error.message}. Choose a file that a report downloaded.`);
  }
  target.value = ""; // so that the same file can be chosen again
}

function onClick({ target, detail }) {
  const action = target.closest("[data-action]")?.dataset.action;
  const event = target.closest(".bar, button.event");
  // After a click with the mouse, Space should play the video and not press that button again.
  if (detail && target.closest("button") && !target.closest("dialog"))
    $("main").focus({ preventScroll: true });
  if (action) ACTIONS[action]();
  else if (event) {
    const { key, start, end } = event.dataset;
    // On a phone the list is below the timeline, which would scroll away.
    const preventScroll = getComputedStyle($("#columns")).overflowY === "visible";
    if (event.closest(".predicted")) editor.reveal(Number(key), { preventScroll });
    player.play({ start: Number(start), end: Number(end) });
  }
}

function onKey(press) {
  const { target } = press;
  const key = press.key.toLowerCase();
  if (press.defaultPrevented || press.isComposing || press.altKey || $("dialog[open]")) return;
  let action;
  if (press.ctrlKey || press.metaKey) {
    // A search, or a time that is still being typed, has the browser's own undo.
    const isTyping = target.matches("input") && target.value !== target.defaultValue;
    if (!isTyping) action = { z: press.shiftKey ? ACTIONS.redo : ACTIONS.undo, y: ACTIONS.redo }[key];
  } else if (target.matches("input, textarea, select")) {
    if (key === "escape") action = () => $("main").focus();
  } else if (!(target.matches("button, video") && (key === " " || key === "enter"))) {
    action = KEYS[key];
  }
  if (!action) return;
  press.preventDefault();
  action(press);
}

function start() {
  corrections.onChange = (video) => {
    for (const changed of video ? [video] : videos) library.update(changed);
    drawVideo();
    drawProgress();
  };
  library.onChoose = (video, event) => {
    $("nav").classList.remove("open");
    openVideo(video);
    $("main").focus({ preventScroll: true });
    if (event && "key" in event) editor.reveal(event.key);
    if (event) player.seek(event.start);
  };
  editor.onSelect = drawVideo;
  player.onTime = drawTime;
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  $("#file").addEventListener("change", loadFile);
  addEventListener("hashchange", openLinkedVideo);
  addEventListener("beforeunload", (leaving) => corrections.wouldBeLost && leaving.preventDefault());

  $("header").hidden = $("#app").hidden = false;
  library.draw();
  openLinkedVideo();
  drawProgress();
}

if (videos.length) start();
else document.body.append(element("p", { className: "notice" }, "This report has no videos."));
