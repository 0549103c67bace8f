"use strict";
// Text from the graph reaches the document only through textContent.

const ENTRIES_PER_PAGE = 200;
const OP_LENGTH = 26;
const NAME_LENGTH = 30;
const SMALLEST_SCALE = 0.7; // Below it a wide sketch scrolls, so that its text stays legible.
const MARGIN = 4;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const colours = new Map(data.severities.map(({ name, colour }) => [name, colour]));
const hiddenSeverities = new Set();
const entries = data.places.flatMap((place) =>
  place.entries.map((entry) => {
    const { code, op, message, setting, outcome } = entry;
    const words = [place.name, code, op, message, ...setting, ...outcome].join("\n").toLowerCase();
    return { ...entry, place: place.name, words };
  }),
);
let chosen = null;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function drawEdge({ curve, tip, control }) {
  const [x, y] = curve.at(-1);
  const [acrossX, acrossY] = [(tip[1] - y) / 2, (x - tip[0]) / 2];
  const head = [tip, [x + acrossX, y + acrossY], [x - acrossX, y - acrossY]];
  const d = `M${curve[0]}C${curve.slice(1).join(" ")}`;
  return [
    shape("path", { d, class: control ? "edge control" : "edge" }),
    shape("polygon", { points: head.join(" "), class: "arrow" }),
  ];
}

function drawBox([op, name, where, isSubject], [x, y]) {
  const [width, height] = data.boxSize;
  const box = shape("g", {
    class: `box ${where}${isSubject ? " subject" : ""}`,
    transform: `translate(${x},${y})`,
  });
  const shortOp = op.length > OP_LENGTH ? `${op.slice(0, OP_LENGTH - 1)}…` : op;
  const shortName = name.length > NAME_LENGTH ? `…${name.slice(1 - NAME_LENGTH)}` : name;
  box.append(
    shape("title", {}, `${op}\n${name}\n${data.legend[where]}`),
    shape("rect", { x: -width / 2, y: -height / 2, width, height, rx: 5 }),
    shape("text", { y: -2, class: "op" }, shortOp),
    shape("text", { y: 11, class: "name" }, shortName),
  );
  return box;
}

function drawSketch(sketch, whenAbsent) {
  const { size, centres, edges } = data.layouts[sketch.layout];
  const boxes = sketch.boxes.map((index) => data.boxes[index]);
  const [width, height] = size.map((length) => length + 2 * MARGIN);
  const svg = shape("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` });
  svg.style.maxWidth = `${width}px`;
  svg.style.minWidth = `${width * SMALLEST_SCALE}px`;
  svg.append(...edges.flatMap(drawEdge), ...boxes.map((box, i) => drawBox(box, centres[i])));
  const remarks = [];
  if (!boxes.some(([, , , isSubject]) => isSubject)) remarks.push(whenAbsent);
  if (sketch.crowded) remarks.push("Some neighbours are not shown.");
  return [svg, ...remarks.map((remark) => element("p", remark))];
}

function drawExcerpt({ name, first, marked, lines }) {
  const listing = element("pre");
  lines.forEach((line, index) => {
    const number = first + index;
    const text = `${String(number).padStart(4)}  ${line}\n`;
    listing.append(element(number === marked ? "mark" : "span", text));
  });
  const figure = element("figure");
  figure.append(element("figcaption", name), listing);
  return figure;
}

function showNode(index) {
  const { others } = chosen.nodes[index];
  byId("others").hidden = others.length === 0;
  byId("others").firstElementChild.textContent = `${others.length} more with this cause`;
  byId("others").lastElementChild.textContent = others.join(", ");
  const [before, after] = chosen.nodes[index].sketches;
  byId("sketches").hidden = byId("legend").hidden = !before;
  if (!before) return;
  const fill = (id, parts) => {
    byId(id).lastElementChild.replaceChildren(...parts);
    // The two stand side by side only where both fit.
    byId(id).style.flexBasis = `calc(${parts[0].style.minWidth} + 2rem)`;
  };
  fill("before", drawSketch(before, "The rewrite adds this node."));
  fill("after", drawSketch(after, "The node is gone."));
}

const query = () => byId("search").value.trim().toLowerCase();
const matchingNode = (entry, text) =>
  entry.nodes.findIndex(({ name, others }) =>
    [name, ...others].some((node) => node.toLowerCase().includes(text)),
  );

function choose(entry, button) {
  chosen = entry;
  byId("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  for (const id of ["severity", "message", "code", "place"]) byId(id).textContent = entry[id];
  byId("severity").style.background = colours.get(entry.severity);
  const lines = [...entry.setting, ...entry.outcome];
  byId("outcome").replaceChildren(...lines.map((line) => element("li", line)));
  byId("excerpts").replaceChildren(...entry.excerpts.map(drawExcerpt));
  const nodes = byId("nodes");
  nodes.replaceChildren();
  for (const node of entry.nodes) nodes.append(element("option", node.name));
  nodes.selectedIndex = Math.max(matchingNode(entry, query()), 0);
  showNode(nodes.selectedIndex);
}

function entryButton(entry) {
  const button = element("button", entry.message, "entry");
  const share = entry.share ? `${entry.share} of the time, ` : "";
  const count = entry.count > 1 ? `${entry.count.toLocaleString("en")} nodes, ` : "";
  button.append(element("small", `${share}${count}${entry.severity}, ${entry.outcome[0]}`));
  button.style.borderColor = colours.get(entry.severity);
  button.addEventListener("click", () => choose(entry, button));
  return button;
}

function appendEntries(matches, start) {
  const list = byId("list");
  const end = Math.min(start + ENTRIES_PER_PAGE, matches.length);
  for (let index = start; index < end; index++) {
    const { place } = matches[index];
    if (place !== matches[index - 1]?.place) list.append(element("h3", place));
    list.append(entryButton(matches[index]));
  }
  if (end === matches.length) return;
  const more = element("button", `Show more (${(matches.length - end).toLocaleString("en")} left)`);
  more.id = "more";
  more.addEventListener("click", () => {
    more.remove();
    appendEntries(matches, end);
  });
  list.append(more);
}

function showList() {
  const text = query();
  const matches = entries.filter(
    (entry) =>
      !hiddenSeverities.has(entry.severity) &&
      (entry.words.includes(text) || matchingNode(entry, text) >= 0),
  );
  byId("list").replaceChildren();
  appendEntries(matches, 0);
  byId("empty").textContent = entries.length ? "No finding matches." : "There are no findings.";
  byId("empty").hidden = matches.length > 0;
  byId("finding").hidden = matches.length === 0;
  if (matches.length) choose(matches[0], byId("list").querySelector(".entry"));
}

function severityButton({ name, count, colour }) {
  const button = element("button", `${name}: ${count.toLocaleString("en")}`, "badge");
  button.style.background = colour;
  button.setAttribute("aria-pressed", "true");
  button.addEventListener("click", () => {
    if (!hiddenSeverities.delete(name)) hiddenSeverities.add(name);
    button.setAttribute("aria-pressed", !hiddenSeverities.has(name));
    showList();
  });
  return button;
}

function stepThroughList(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  const buttons = [...byId("list").querySelectorAll(".entry")];
  const next = buttons[buttons.findIndex((button) => button.hasAttribute("aria-current")) + step];
  event.preventDefault();
  next?.focus();
  next?.click();
}

byId("headline").textContent = data.headline;
byId("measured").append(...data.measured.map((line) => element("p", line)));
byId("severities").append(...data.severities.map(severityButton));
byId("legend").append(
  ...Object.entries(data.legend).map(([where, text]) => element("span", text, where)),
  "A bold box is the finding's node or a part of its replacement. A dashed edge only waits.",
);
const notes = byId("notes");
notes.hidden = data.notes.length === 0;
notes.open = data.notes.length <= 2;
notes.firstElementChild.textContent = `Notes (${data.notes.length})`;
notes.lastElementChild.append(...data.notes.map((note) => element("li", note)));
byId("search").addEventListener("input", showList);
byId("nodes").addEventListener("change", (event) => showNode(event.target.selectedIndex));
document.querySelector("nav").addEventListener("keydown", stepThroughList);
showList();
