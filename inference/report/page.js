// Joins the parts: what each button and key does, and what is drawn again after a change.

const corrections = new Corrections();
const player = new Player();
const editor = new Editor(corrections, player);
const library = new Library(corrections);
const timeline = videos.length ? new Timeline(editor, player) : null;

const button = (action) => $(`[data-action=${action}]`);
const withStatus = (...statuses) => videos.filter((video) => statuses.includes(corrections.status(video)));
const workedOn = () => withStatus("edited", "checked", "redrafted");
let drawnOthers; // what the read-only columns and tracks were last drawn for

/** What each button does, by its data-action. */
const ACTIONS = {
  play: () => player.toggle(),
  replay: () => editor.selected && player.play(editor.selected),
  add: () => editor.add(),
  split: () => editor.split(),
  // The next event takes the deleted one's place, under the second click or the key that is held down.
  remove: ({ detail, repeat }) => detail > 1 || repeat || editor.remove(),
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
    if (!confirm(`Discard your edits to ${editor.video.id}?`)) return;
    corrections.discard([editor.video]);
    say("These are the folder's captions. Undo brings your version back.");
  },
  list: () => $("nav").classList.toggle("open"),
  showRedrafted() {
    $("#search").value = "";
    $("#filter").value = "redrafted";
    library.draw();
    openVideo(withStatus("redrafted")[0]);
  },
  help: () => $("#help").showModal(),
  files: showDownloads,
  downloadDone: () => download("corrected.json", workedOn()),
  downloadAll: () => download("annotations.json", videos),
  downloadOrphans: () => download("earlier-corrections.json", corrections.orphans()),
  discardOrphans() {
    if (!confirm(`Discard your corrections of ${count(corrections.orphans().length, "video")}?`)) return;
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
  $("main h2").textContent = video.id;
  Object.assign($("#status"), { className: `badge ${status}`, textContent: STATUS_NAMES[status] });
  $("#choice").hidden = status !== "redrafted";
  button("revert").hidden = !corrections.isEdited(video);
  $("span", button("check")).textContent = corrections.isChecked(video) ? "Checked" : "Mark checked";
  button("check").ariaPressed = String(corrections.isChecked(video));
  drawOthers(video, status === "redrafted");
  editor.draw();
  timeline.draw();
  drawTime();
}

function drawOthers(video, isRedrafted) {
  if (drawnOthers?.video === video && drawnOthers.isRedrafted === isRedrafted) return;
  drawnOthers = { video, isRedrafted };
  const others = video.references.map((events, index, all) => ({
    title: all.length > 1 ? `Reference ${index + 1}` : "Reference",
    kind: "reference",
    events: byStart(events),
  }));
  const title = video.status === "draft" ? "New drafts" : "Corrected in the folder";
  if (isRedrafted) others.unshift({ title, kind: "redrafted", events: video.drafts });
  $("#other-columns").replaceChildren(...others.map(readOnlyColumn));
  timeline.drawOthers(others);
}

/** Of the events that can be edited, only the selected one is ever shown as current: the keys act on it. */
function drawTime() {
  const { time } = player;
  const { selected } = editor;
  $("#clock").textContent = `${formatTime(time)} / ${formatTime(editor.video.duration)}`;
  timeline.showTime(time);
  const current = selected?.start <= time && time <= selected.end ? selected : undefined;
  for (const parent of $$("#events, .track.predicted")) markEvent(parent, "now", current);
  for (const node of $$(":is(#other-columns, #other-tracks) [data-start]")) {
    node.classList.toggle("now", node.event.start <= time && time < node.event.end);
  }
}

function drawProgress() {
  const [checked, edited] = [withStatus("checked").length, withStatus("edited", "redrafted").length];
  Object.assign($("#progress progress"), { max: videos.length, value: checked });
  $("#progress span").textContent =
    `${checked.toLocaleString("en")} of ${count(videos.length, "video")} checked` +
    (edited ? `, ${edited.toLocaleString("en")} edited` : "");
  button("undo").disabled = !corrections.canUndo;
  button("redo").disabled = !corrections.canRedo;
  $("#unsaved").hidden = corrections.areStored;

  const notice = (id, { length }, text) => {
    $(id).hidden = !length;
    $(`${id} span`).textContent = `Your corrections of ${count(length, "video")} ${text}`;
  };
  notice("#redrafted", withStatus("redrafted"), "are kept, but the folder's captions have changed since.");
  notice(
    "#orphans",
    corrections.orphans(),
    "are set aside: the report has no video of that id and length any more.",
  );
}

function showDownloads() {
  const done = workedOn().length;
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

function onClick(click) {
  const { target, detail } = click;
  const action = target.closest("[data-action]")?.dataset.action;
  const node = target.closest(".bar, button.event");
  // After a click with the mouse, Space should play the video and not press that button again.
  if (detail && target.closest("button") && !target.closest("dialog"))
    $("main").focus({ preventScroll: true });
  if (action) ACTIONS[action](click);
  else if (node && !target.matches(".handle")) playEvent(node);
}

function playEvent(node) {
  if (node.closest(".predicted")) {
    editor.reveal(node.event.key, { preventScroll: true });
    editor.scrollToSelected();
  }
  player.play(node.event);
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
    const drawList = () => (video ? [video] : videos).forEach((changed) => library.update(changed));
    // A search may list hundreds of the video's events, so the list waits for a pause in the typing.
    if (video && document.activeElement.matches("textarea")) {
      clearTimeout(video.listTimer);
      video.listTimer = setTimeout(drawList, 200);
    } else drawList();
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
  timeline.onClick = playEvent;
  player.onTime = () => {
    editor.follow(player.time);
    drawTime();
  };
  // A field keeps the focus until the click is complete, or the selection would move on to the playhead.
  $("main").addEventListener("mousedown", (down) => {
    if (down.target.closest("button:not(#events *)")) down.preventDefault();
  });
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
