// The timeline, filters and drill-down of a log. Log text reaches the page only through textContent and Vega data.
const PAGE_SIZE = 100;
const MESSAGE_COUNT = 20;
const TRACK_HEIGHT = 44;
const BAR_HEIGHT = 26;
const LABEL_WIDTH = 30;
const PIXELS_PER_BIN = 3;
const ROUND_SECONDS = [2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400];

const root = document.querySelector(".explorer");
const form = root.querySelector("form");
const timeline = root.querySelector(".timeline");
const dialog = root.querySelector("dialog");

const log = await loadLog();
const { position, template, service, workflow, session, count, line, file, text } = log.rows;
const fullRange = [position[0], position.at(-1) + 1];
const flaggedRows = new Set(log.incidents.flatMap((incident) => incident.rows));
// An incident such as a missing message has no position.
const locatedIncidents = log.incidents.filter(({ span }) => span).map((each) => ({ ...each, start: each.span[0], stop: each.span[1] }));
const trackColumn = log.rows[log.trackColumn];
let range = fullRange;
let filteredRows = [];
let detailStack = [];
let wasDragged = false;

/** Decompress the embedded log. A row is one line, or `count` omitted lines of one message if its `line` is 0. */
async function loadLog() {
  const binary = atob(document.getElementById("log-data").textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  for (const deltas of [data.rows.position, data.rows.line]) {
    for (let i = 1; i < deltas.length; i++) deltas[i] += deltas[i - 1];
  }
  return data;
}

function createElement(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function createButton(label, onclick) {
  return Object.assign(createElement("button", "", label), { type: "button", onclick });
}

function formatCount(value, noun) {
  return `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
}

function formatPosition(value) {
  if (!log.hasTimestamps) return `event ${Math.round(value).toLocaleString("en")}`;
  const isOneDay = Math.floor(fullRange[0] / 864e5) === Math.floor(fullRange[1] / 864e5);
  return new Date(value).toISOString().slice(isOneDay ? 11 : 0, 23).replace("T", " ");
}

function formatDuration(milliseconds) {
  const [size, unit] = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"]].find(([size]) => milliseconds >= size) ?? [1, "ms"];
  return `${Number((milliseconds / size).toPrecision(3))} ${unit}`;
}

/** Fill `container` with an element for each item, one page at a time. */
function renderPaged(container, items, renderItem) {
  const appendPage = (start) => {
    container.append(...items.slice(start, start + PAGE_SIZE).map((item, i) => renderItem(item, start + i)));
    const remaining = items.length - start - PAGE_SIZE;
    if (remaining <= 0) return;
    const button = createButton(`Show more (${remaining.toLocaleString("en")} left)`, () => {
      container.focus({ preventScroll: true });
      button.remove();
      appendPage(start + PAGE_SIZE);
    });
    container.append(button);
  };
  container.replaceChildren(...(items.length ? [] : [createElement("p", "", "No lines.")]));
  container.scrollTop = 0;
  appendPage(0);
}

/** Render a line. Within a session, `previousRow` adds the delay and replaces the link to the session. */
function renderLine(row, previousRow) {
  const element = createElement("div", flaggedRows.has(row) ? "line flagged" : "line");
  element.append(createElement("span", "location", (file ? `${log.files[file[row]]}:` : "") + line[row]));
  if (log.hasTimestamps) element.append(createElement("span", "time", formatPosition(position[row])));
  if (log.hasTimestamps && previousRow !== undefined) {
    element.append(createElement("span", "delay", `+${formatDuration(position[row] - position[previousRow])}`));
  }
  if (log.services.length) {
    const label = createElement("span", "service", log.services[service[row]] ?? "");
    label.style.borderColor = log.trackColumn === "service" ? log.tracks[getTrack(row)].color : "transparent";
    element.append(label);
  }
  const prefix = `${log.services[service[row]]}: `;
  const message = text?.[row] ?? log.templates[template[row]];
  element.append(createElement("span", "message", message.startsWith(prefix) ? message.slice(prefix.length) : message));
  if (session[row] >= 0 && previousRow === undefined) {
    element.append(createButton(`session ${session[row]}`, () => openDetail(describeSession(session[row]))));
  }
  return element;
}

function getTrack(row) {
  const index = trackColumn[row];
  return index < 0 ? log.tracks.length - 1 : Math.min(index, log.tracks.length - 1);
}

function findRows(predicate) {
  const rows = [];
  for (let row = 0; row < position.length; row++) if (predicate(row)) rows.push(row);
  return rows;
}

function applyFilters() {
  const query = form.elements.text.value.trim().toLowerCase();
  const [serviceIndex, workflowIndex] = ["service", "workflow"].map((name) => form.elements[name].selectedIndex - 1);
  const templateMatches = log.templates.map((each) => each.toLowerCase().includes(query));
  filteredRows = findRows(
    (row) =>
      (serviceIndex < 0 || service[row] === serviceIndex) &&
      (workflowIndex < 0 || workflow[row] === workflowIndex) &&
      (templateMatches[template[row]] || text?.[row]?.toLowerCase().includes(query)),
  );
  return renderSelection();
}

/** Show the positions from `start` to `stop`, moved and clipped to stay within the log. */
function setRange(start, stop) {
  const span = Math.min(Math.max(stop - start, 10), fullRange[1] - fullRange[0]);
  const first = Math.min(Math.max((start + stop - span) / 2, fullRange[0]), fullRange[1] - span);
  range = [first, first + span];
  return renderSelection();
}

async function renderSelection() {
  const rows = filteredRows.filter((row) => position[row] >= range[0] && position[row] < range[1]);
  const embeddedRows = rows.filter((row) => line[row]);
  const total = rows.reduce((sum, row) => sum + count[row], 0);
  const omission = embeddedRows.length < total ? ` This page holds ${embeddedRows.length.toLocaleString("en")} of them.` : "";
  root.querySelector(".status").textContent =
    `${formatCount(total, "line")} from ${formatPosition(range[0])} to ${formatPosition(range[1] - 1)}.${omission}`;
  renderPaged(root.querySelector(".selection"), embeddedRows, (row) => renderLine(row));
  renderMessages(rows);
  await renderTimeline(rows);
}

function renderMessages(rows) {
  const totals = new Float64Array(log.templates.length);
  for (const row of rows) totals[template[row]] += count[row];
  const codes = [...totals.keys()].filter((code) => totals[code]).sort((a, b) => totals[b] - totals[a]);
  const elements = codes.slice(0, MESSAGE_COUNT).map((code) => {
    const element = createElement("div", "line");
    element.append(
      createElement("span", "location", totals[code].toLocaleString("en")),
      createElement("span", "message", log.templates[code]),
      createButton("filter", () => selectFilter("text", log.templates[code])),
    );
    return element;
  });
  const shown = codes.length > MESSAGE_COUNT ? `The ${MESSAGE_COUNT} most frequent of ` : "";
  root.querySelector(".messages summary").textContent = `${shown}${formatCount(codes.length, "message")} in this selection`;
  root.querySelector(".messages div").replaceChildren(...elements);
}

/** Round `minSize` up to a round duration or count that is a multiple of the resolution of the rows. */
function selectBinSize(minSize) {
  const decimal = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(Math.max(minSize, 1))));
  const isClockScale = log.hasTimestamps && minSize > 1000 && minSize <= 864e5;
  const size = (isClockScale ? ROUND_SECONDS.map((seconds) => seconds * 1000) : decimal).find((each) => each >= minSize);
  return Math.ceil(size / log.resolution) * log.resolution;
}

/** Draw a histogram for each track, scaled to its own peak so that a quiet service stays visible. */
function renderTimeline(rows) {
  const width = timeline.clientWidth;
  const binSize = selectBinSize(((range[1] - range[0]) * PIXELS_PER_BIN) / Math.max(width, 100));
  const origin = Math.floor(range[0] / binSize) * binSize;
  const histograms = log.tracks.map(() => new Float64Array(Math.ceil((range[1] - origin) / binSize)));
  for (const row of rows) histograms[getTrack(row)][Math.floor((position[row] - origin) / binSize)] += count[row];
  const binLabel = log.hasTimestamps ? formatDuration(binSize) : formatCount(binSize, "event");
  const bars = [];
  const tracks = log.tracks.map(({ name, color }, index) => {
    const peak = Math.max(...histograms[index]);
    const bottom = (index + 1) * TRACK_HEIGHT + 14;
    histograms[index].forEach((value, bin) => {
      if (!value) return;
      const start = origin + bin * binSize;
      const tooltip = `${name}\n${formatCount(value, "line")} in ${binLabel} from ${formatPosition(start)}`;
      bars.push({ start, stop: start + binSize, bottom, top: bottom - Math.max((BAR_HEIGHT * value) / peak, 2), color, tooltip });
    });
    return { name, bottom, scale: peak ? `peak ${peak.toLocaleString("en")} per ${binLabel}` : "" };
  });
  // Where labels would overlap, only the most severe incident gets one.
  const incidents = [];
  for (const { number, reason, start, stop } of locatedIncidents.filter((each) => each.stop >= range[0] && each.start < range[1])) {
    const x = Math.min(Math.max(((start - range[0]) / (range[1] - range[0])) * width, 0), width - LABEL_WIDTH);
    const isFree = incidents.every((other) => !other.label || Math.abs(other.x - x) >= LABEL_WIDTH);
    incidents.push({ number, reason, start, stop, x, label: isFree ? `#${number}` : "" });
  }
  return view.width(width).signal("domain", range).data("bars", bars).data("tracks", tracks).data("incidents", incidents).runAsync();
}

function buildTimelineSpec() {
  const x = (field) => ({ scale: "x", field });
  const buildMark = (type, data, update, options) => ({ type, from: data && { data }, encode: { update }, aria: false, ...options });
  const labelY = { field: "bottom", offset: -BAR_HEIGHT - 3 };
  const fullHeight = { y: { value: 0 }, y2: { signal: "height" } };
  const pointerX = "clamp(x(), 0, width)";
  return {
    height: log.tracks.length * TRACK_HEIGHT + 16,
    padding: { top: 0, left: 0, right: 0, bottom: 24 },
    autosize: "none",
    config: { text: { font: "Arial, Liberation Sans, Helvetica, sans-serif", fontSize: 12 } },
    signals: [
      { name: "domain", value: fullRange },
      {
        name: "brush",
        value: null,
        on: [
          { events: "pointerdown", update: `[${pointerX}, ${pointerX}]` },
          { events: "window:pointermove", update: `brush && [brush[0], ${pointerX}]` },
        ],
      },
    ],
    data: [{ name: "bars" }, { name: "tracks" }, { name: "incidents" }],
    scales: [{ name: "x", type: log.hasTimestamps ? "utc" : "linear", domain: { signal: "domain" }, range: "width", zero: false }],
    axes: [
      {
        scale: "x",
        orient: "bottom",
        format: log.hasTimestamps ? { milliseconds: ":%S.%L", seconds: "%H:%M:%S", minutes: "%H:%M", hours: "%H:%M", date: "%b %d", week: "%b %d" } : ",d",
        tickCount: { signal: "max(width / 110, 5)" },
        labelFlush: 30,
        labelOverlap: "greedy",
        labelSeparation: 8,
        labelFontSize: 11,
        labelColor: "#5b6472",
        domainColor: "#c5cad3",
        tickColor: "#c5cad3",
        aria: false,
      },
    ],
    marks: [
      buildMark("rect", "incidents", { x: { ...x("start"), offset: -2 }, x2: { ...x("stop"), offset: 2 }, ...fullHeight, fill: { value: "#d55e00" }, fillOpacity: { value: 0.13 }, description: { field: "reason" } }, { clip: true, aria: true }),
      buildMark("rule", "tracks", { x: { value: 0 }, x2: { signal: "width" }, y: { field: "bottom" }, stroke: { value: "#e1e4e9" } }),
      buildMark("rect", "bars", { x: x("start"), x2: x("stop"), y: { field: "top" }, y2: { field: "bottom" }, fill: { field: "color" }, description: { field: "tooltip" } }, { clip: true, aria: true }),
      buildMark("text", "tracks", { y: labelY, text: { field: "name" }, fontWeight: { value: "bold" }, fill: { value: "#1c2330" }, limit: { signal: "width - 160" } }),
      buildMark("text", "tracks", { x: { signal: "width" }, y: labelY, align: { value: "right" }, text: { field: "scale" }, fontSize: { value: 11 }, fill: { value: "#5b6472" } }),
      buildMark("text", "incidents", { x: { field: "x" }, y: { value: 12 }, text: { field: "label" }, fontWeight: { value: "bold" }, fill: { value: "#a84a00" }, cursor: { value: "pointer" } }),
      buildMark("rect", undefined, { x: { signal: "brush ? brush[0] : 0" }, x2: { signal: "brush ? brush[1] : 0" }, ...fullHeight, fill: { value: "#0072b2" }, fillOpacity: { value: 0.2 } }, { interactive: false }),
    ],
  };
}

/** End a drag on the timeline, and zoom to it. */
function finishBrush(event) {
  const brush = view.signal("brush");
  if (!brush) return;
  view.signal("brush", null).runAsync();
  wasDragged = event.type === "pointerup" && Math.abs(brush[1] - brush[0]) > 4;
  if (wasDragged) setRange(...brush.map((pixel) => +view.scale("x").invert(pixel)).sort((a, b) => a - b));
}

/** Open the incident of a clicked label or band. If a tap opened it on pointerup, its click would hit the dialog. */
function openClickedIncident(event) {
  if (wasDragged) return;
  const clicked = +view.scale("x").invert(event.clientX - timeline.getBoundingClientRect().left);
  const margin = (12 * (range[1] - range[0])) / timeline.clientWidth;
  const mark = event.target.__data__?.datum;
  // Of nested incidents the shortest is opened, since the others can be reached beside it.
  const [shortest] = locatedIncidents
    .filter(({ start, stop }) => start - margin <= clicked && clicked <= stop + margin)
    .sort((a, b) => a.stop - a.start - (b.stop - b.start));
  const incident = event.target.tagName === "text" && mark?.label ? mark : shortest;
  if (incident) openDetail(describeIncident(incident.number - 1));
}

/** Zoom or pan for `key`, and return whether it is a timeline key. */
function handleTimelineKey(key) {
  const [start, stop] = range;
  const step = (stop - start) / 4;
  const next = {
    "+": [start + step, stop - step],
    "=": [start + step, stop - step],
    "-": [start - 2 * step, stop + 2 * step],
    ArrowLeft: [start - step, stop - step],
    ArrowRight: [start + step, stop + step],
    0: fullRange,
  }[key];
  if (next) setRange(...next);
  return Boolean(next);
}

function describeSession(label) {
  const rows = findRows((row) => session[row] === label);
  const duration = log.hasTimestamps ? ` in ${formatDuration(position[rows.at(-1)] - position[rows[0]])}` : "";
  const renderItem = (row, index) => renderLine(row, rows[Math.max(index - 1, 0)]);
  return { title: `Session ${label}`, text: `${formatCount(rows.length, "line")}${duration}.`, rows, items: rows, renderItem };
}

function describeIncident(index) {
  const { number, reason, related, rows, lineCount, span } = log.incidents[index];
  const hint = lineCount ? "" : `. It has no lines of its own${span ? ": see it on the timeline" : ""}.`;
  const omission = rows.length < lineCount ? `. This page holds ${rows.length.toLocaleString("en")} of its ${formatCount(lineCount, "line")}.` : "";
  const text = [reason + hint + omission, ...related.map((each) => `Also ${each}`)].join("\n");
  return { title: `Incident ${number}`, text, rows, span, items: rows, renderItem: (row) => renderLine(row) };
}

/** List the sessions of one path, longest duration first. */
function describePath(index) {
  const path = log.paths[index];
  const labels = new Set(path.sessions);
  const groups = Map.groupBy(findRows((row) => labels.has(session[row])), (row) => session[row]);
  const getDuration = (rows) => position[rows.at(-1)] - position[rows[0]];
  const renderItem = (rows) => {
    const element = createElement("div", rows.some((row) => flaggedRows.has(row)) ? "line flagged" : "line");
    const duration = log.hasTimestamps ? ` in ${formatDuration(getDuration(rows))}` : "";
    element.append(
      createElement("span", "location", line[rows[0]]),
      createElement("span", "time", formatPosition(position[rows[0]])),
      createElement("span", "message", formatCount(rows.length, "line") + duration),
      createButton(`session ${session[rows[0]]}`, () => openDetail(describeSession(session[rows[0]]))),
    );
    return element;
  };
  const omission = groups.size < path.sessionCount ? ` This page holds ${groups.size.toLocaleString("en")} of them.` : "";
  const items = [...groups.values()].sort((a, b) => getDuration(b) - getDuration(a));
  return { title: `${formatCount(path.sessionCount, "session")} of one path, longest first`, text: `${path.text}.${omission}`, rows: [], items, renderItem };
}

function openDetail(detail) {
  detailStack = dialog.open ? [...detailStack, detail] : [detail];
  dialog.querySelector("h3").textContent = detail.title;
  dialog.querySelector("p").textContent = detail.text;
  dialog.querySelector(".back").hidden = detailStack.length < 2;
  dialog.querySelector(".locate").hidden = !detail.rows.length && !detail.span;
  renderPaged(dialog.querySelector(".lines"), detail.items, detail.renderItem);
  if (dialog.open) dialog.querySelector(".close").focus();
  else dialog.showModal();
}

function locateDetail() {
  const { rows, span } = detailStack.at(-1);
  const [start, stop] = span ?? [position[rows[0]], position[rows.at(-1)]];
  const margin = Math.max((stop - start) / 4, 5 * log.resolution);
  dialog.close();
  resetFilters();
  setRange(start - margin, stop + margin);
  timeline.focus();
}

function resetFilters() {
  for (const name of ["service", "workflow", "text"]) form.elements[name].value = "";
  range = fullRange;
  applyFilters();
}

function selectFilter(name, value) {
  form.elements[name].value = value;
  applyFilters();
  form.scrollIntoView({ block: "start" });
  form.elements[name].focus({ preventScroll: true });
}

for (const [name, labels] of [["service", log.services], ["workflow", log.workflows]]) {
  form.elements[name].append(...labels.map((label, index) => new Option(label, index)));
  form.elements[name].parentElement.hidden = !labels.length;
}
// With `ast`, Vega interprets its expressions, so the page's security policy need not allow eval.
const embedOptions = { mode: "vega", renderer: "svg", ast: true, actions: false, hover: false, tooltip: false };
const { view } = await vegaEmbed(timeline.firstElementChild, buildTimelineSpec(), embedOptions);

form.addEventListener("input", applyFilters);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", resetFilters);
timeline.addEventListener("click", openClickedIncident);
timeline.addEventListener("dblclick", () => setRange(...fullRange));
timeline.addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey && handleTimelineKey(event.key)) event.preventDefault();
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, finishBrush);
for (const button of root.querySelectorAll("[data-key]")) button.onclick = () => handleTimelineKey(button.dataset.key);
dialog.querySelector(".close").onclick = () => dialog.close();
dialog.querySelector(".back").onclick = () => openDetail(detailStack.splice(-2)[0]);
dialog.querySelector(".locate").onclick = locateDetail;

// The tables of the page link to the explorer, with data-action="KIND INDEX".
document.addEventListener("click", (event) => {
  const [kind, index] = event.target.closest("[data-action]")?.dataset.action.split(" ") ?? [];
  const describe = { incident: describeIncident, path: describePath }[kind];
  if (describe) openDetail(describe(Number(index)));
  else if (kind) {
    resetFilters();
    if (kind === "message") selectFilter("text", log.templates[index]);
    else selectFilter(kind, index);
  }
});

await applyFilters();
addEventListener("resize", () => view.width() !== timeline.clientWidth && renderSelection());
root.ariaBusy = "false";
