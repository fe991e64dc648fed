"use strict";
// Draws the pages that Python has laid out. Every text goes in through textContent, so it stays text.

const { pages, nodes, forward, backward, nan, note } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const LINE = 19, MAX_LETTERS = 28, MAX_MATCHES = 30;
const LEAST_ZOOM = 0.8, GREATEST_ZOOM = 2; // at which a page opens: smaller letters cannot be read from afar

// pass is null while everything is shown, and otherwise `done` of its steps have been taken.
const state = { page: 0, selected: null, pass: null, done: 0, x: 0, y: 0, zoom: 1 };

function add(parent, tag, attributes = {}, text = null) {
  const isDrawn = parent instanceof SVGElement;
  const element = isDrawn ? document.createElementNS(parent.namespaceURI, tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== null) element.textContent = text;
  return parent.appendChild(element);
}

const shortened = (text) => (text.length > MAX_LETTERS ? text.slice(0, MAX_LETTERS - 1) + "…" : text);
const trail = (page) => (page === null ? [] : [...trail(pages[page].parent), page]);
const currentStep = () => (state.pass ? state.pass[state.done - 1] : null);
const pagesWithNan = new Set(nodes.filter((node) => node.value?.nans).flatMap((node) => trail(node.page)));

// The graph

function holds(item, node) {
  return "node" in item ? item.node === node : node !== undefined && trail(nodes[node].page).includes(item.page);
}

function linesOf(number, waiting, totals) {
  const node = nodes[number];
  const lines = [["name", node.name], ["op", node.op], ["shape", node.shape === "scalar" ? "" : node.shape]];
  const shown = lines.filter(([, text]) => text);
  const isKnown = !waiting.has(number);
  if (node.value) shown.push(["value", isKnown ? node.value.brief : "?"]);
  if (node.tangent) shown.push(["tangent", isKnown ? `tangent ${node.tangent.brief}` : ""]);
  const gradient = state.pass ? totals.get(number) : node.gradient?.brief;
  if (node.gradient) shown.push(["gradient", gradient === undefined ? "" : `grad ${gradient}`]);
  return shown;
}

function drawGraph() {
  const page = pages[state.page], step = currentStep(), graph = byId("graph");
  const waiting = new Set(state.pass === forward ? forward.slice(state.done).map((step) => step.node) : []);
  const totals = new Map(state.pass === backward ? backward.slice(0, state.done).map((s) => [s.source, s.total]) : []);
  graph.replaceChildren();
  const labels = [];
  for (const { ends, path, label } of page.edges.filter((edge) => edge.path.length)) {
    const [source, target] = ends.map((end) => page.items[end]);
    const isActive = step && holds(target, step.node) && (state.pass === forward || holds(source, step.source));
    const d = `M${path.slice(0, 2)}C${path.slice(2)}`;
    const edge = add(graph, "path", { d, class: isActive ? "edge active" : "edge" });
    const slope = isActive && step.slope?.length <= 12 ? step.slope : "";
    if (slope || label) labels.push([edge, slope ? "label slope" : "label", slope || label]);
  }
  for (const item of page.items) {
    const [x, y, width, height] = item.box, isBox = "page" in item, node = nodes[item.node];
    const kinds = isBox
      ? ["box", pages[item.page].kind, pagesWithNan.has(item.page) && "nan"]
      : [node.role, node.page !== state.page && "outside", waiting.has(item.node) ? "waiting" : node.value?.nans && "nan"];
    kinds.push(item.node === state.selected && "selected");
    kinds.push(step && (holds(item, step.node) || holds(item, step.source)) && "active");
    const group = add(graph, "g", { class: ["item", ...kinds.filter(Boolean)].join(" "), tabindex: 0, role: "button" });
    const lines = isBox
      ? pages[item.page].title.map((text, i) => [["name", "op"][i] ?? "shape", text])
      : linesOf(item.node, waiting, totals);
    group.dataset.name = lines[0][1];
    add(group, "title", {}, isBox ? `Enter ${lines[0][1]}` : node.formula || node.name);
    add(group, "rect", { x, y, width, height });
    lines.forEach(([kind, text], i) => {
      add(group, "text", { class: kind, x: x + width / 2, y: y + LINE * (i + 1) }, shortened(text));
    });
    const choose = () => (isBox ? enter(item.page) : select(item.node));
    group.addEventListener("click", () => drag.moved || choose());
    group.addEventListener("keydown", (event) => event.key === "Enter" && choose());
  }
  for (const [edge, kind, text] of labels) {
    const { x, y } = edge.getPointAtLength(edge.getTotalLength() / 2);
    add(graph, "text", { class: kind, x, y: y - 10 }, text);
  }
}

// Panning and zooming

function place() {
  byId("graph").setAttribute("transform", `translate(${state.x} ${state.y}) scale(${state.zoom})`);
}

function fit(least = 0) {
  const frame = byId("canvas").getBoundingClientRect(), [width, height] = pages[state.page].size, margin = 20;
  const whole = Math.min((frame.width - 2 * margin) / width, (frame.height - 2 * margin) / height, GREATEST_ZOOM);
  state.zoom = whole > 0.7 * least ? whole : least;
  state.x = Math.max((frame.width - width * state.zoom) / 2, margin);
  state.y = (frame.height - height * state.zoom) / 2;
  place();
}

function bringIntoView(node) {
  const frame = byId("canvas").getBoundingClientRect();
  const [x, y, width, height] = pages[state.page].items.find((item) => holds(item, node)).box.map((n) => n * state.zoom);
  if (state.x + x < 0 || state.x + x + width > frame.width) state.x = (frame.width - width) / 2 - x;
  if (state.y + y < 0 || state.y + y + height > frame.height) state.y = (frame.height - height) / 2 - y;
  place();
}

function zoomBy(factor, x = byId("canvas").clientWidth / 2, y = byId("canvas").clientHeight / 2) {
  Object.assign(state, { x: x - factor * (x - state.x), y: y - factor * (y - state.y), zoom: factor * state.zoom });
  place();
}

const drag = { from: null, moved: false };
byId("canvas").addEventListener("pointerdown", (event) => {
  Object.assign(drag, { from: [event.clientX - state.x, event.clientY - state.y], moved: false });
});
addEventListener("pointermove", (event) => {
  if (!drag.from || !event.buttons) return;
  const x = event.clientX - drag.from[0], y = event.clientY - drag.from[1];
  drag.moved ||= Math.hypot(x - state.x, y - state.y) > 4; // less is a click
  if (drag.moved) Object.assign(state, { x, y });
  place();
});
addEventListener("pointerup", () => (drag.from = null));
byId("canvas").addEventListener("wheel", (event) => {
  event.preventDefault();
  const frame = byId("canvas").getBoundingClientRect();
  zoomBy(Math.exp(-event.deltaY / 600), event.clientX - frame.left, event.clientY - frame.top);
}, { passive: false });

// A node's details

function colour(level) {
  if (level === -128) return [0, 0, 0]; // NaN
  const full = level < 0 ? [37, 99, 235] : [220, 70, 30];
  return full.map((channel) => 255 - ((255 - channel) * Math.abs(level)) / 127);
}

function describeArray(panel, title, array) {
  add(panel, "h3", { class: title.toLowerCase() }, title);
  const odd = [array.nans && `${array.nans} NaN`, array.infinities && `${array.infinities} infinite`];
  add(panel, "p", {}, [array.range, ...odd].filter(Boolean).join("; "));
  if (!array.heat) return;
  const levels = Int8Array.from(atob(array.heat.levels), (letter) => letter.charCodeAt(0));
  const columns = array.heat.columns, rows = levels.length / columns;
  if (array.table) {
    const table = add(panel, "table", { class: title.toLowerCase() });
    array.table.forEach((entries, i) => {
      const row = add(table, "tr");
      entries.forEach((text, j) => {
        add(row, "td", {}, text).style.background = `rgba(${colour(levels[i * columns + j])}, 0.4)`;
      });
    });
    return;
  }
  const canvas = add(panel, "canvas", { width: columns, height: rows }), image = new ImageData(columns, rows);
  levels.forEach((level, i) => image.data.set([...colour(level), 255], 4 * i));
  canvas.getContext("2d").putImageData(image, 0, 0);
  Object.assign(canvas.style, { width: `${Math.min(20 * columns, 320)}px`, height: `${Math.min(20 * rows, 130)}px` });
  add(panel, "small", {}, `${array.heat.caption}; blue is negative`);
}

function drawDetails() {
  const panel = byId("details"), node = nodes[state.selected];
  panel.replaceChildren();
  panel.hidden = !node;
  if (!node) return;
  add(add(panel, "h2", {}, node.name), "button", { "aria-label": "Close" }, "×").onclick = () => select(null);
  add(panel, "p", {}, node.formula || node.role);
  add(panel, "p", {}, [node.shape, node.dtype].filter(Boolean).join(", "));
  if (node.line) add(panel, "code", {}, node.line);
  if (!node.value) add(panel, "p", {}, "It has no single value: it lies in a loop, a branch or compiled code.");
  for (const title of ["Value", "Tangent", "Gradient"]) {
    if (node[title.toLowerCase()]) describeArray(panel, title, node[title.toLowerCase()]);
  }
}

// Moving about

function draw() {
  document.body.className = state.pass === backward ? "backward" : "";
  byId("trail").replaceChildren();
  for (const page of trail(state.page)) {
    add(byId("trail"), "button", {}, pages[page].title[0]).onclick = () => enter(page);
  }
  const step = currentStep();
  const hint = forward.length ? "→ steps forward through the values" : "";
  const hints = [hint + (backward.length ? ", and ← backward through the gradients." : hint && "."), note];
  byId("count").textContent = step ? `${state.pass === forward ? "Forward" : "Backward"} ${state.done} of ${state.pass.length}.` : "";
  byId("step").textContent = step ? step.text : ["Click a node for its numbers, or a box to enter it.", ...hints].join(" ");
  byId("up").disabled = state.page === 0;
  byId("forward").disabled = !forward.length;
  byId("backward").disabled = !backward.length && state.pass !== forward;
  byId("reset").disabled = !state.pass;
  drawDetails();
  drawGraph();
}

function enter(page) {
  state.page = page;
  draw();
  fit(LEAST_ZOOM);
}

function goTo(node) {
  if (nodes[node].page === state.page) draw();
  else enter(nodes[node].page);
  bringIntoView(node);
}

function select(node) {
  const widthChanges = (node === null) !== (state.selected === null);
  state.selected = node;
  draw();
  if (widthChanges) fit(LEAST_ZOOM);
  if (node !== null) pages[state.page].items.some((item) => item.node === node) ? bringIntoView(node) : goTo(node);
}

function stepTo(pass, done) {
  Object.assign(state, { pass: done ? pass : null, done });
  if (done) goTo(currentStep().node);
  else draw();
}

// Right goes on through the values and left through the gradients, as the graph reads. The other key undoes a step.
function stepRight() {
  if (state.pass === backward) stepTo(backward, state.done - 1);
  else stepTo(forward, Math.min(state.done + 1, forward.length));
}

function stepLeft() {
  if (state.pass === forward && (state.done < forward.length || !backward.length)) stepTo(forward, state.done - 1);
  else stepTo(backward, Math.min(state.pass === backward ? state.done + 1 : 1, backward.length));
}

function leave() {
  if (state.page) enter(pages[state.page].parent);
}

function search() {
  const words = byId("search").value.trim().toLowerCase(), list = byId("matches");
  list.replaceChildren();
  if (!words) return;
  const found = [
    ...pages.slice(1).map((page, i) => [page.title.slice(0, 2), () => enter(i + 1)]),
    ...nodes.map((node, i) => [[node.name, node.op, node.page ? `in ${pages[node.page].title[0]}` : ""], () => {
      goTo(i);
      select(i);
    }]),
  ].filter(([parts]) => parts.slice(0, 2).some((part) => part.toLowerCase().includes(words)));
  found.sort(([a], [b]) => (b[0].toLowerCase() === words) - (a[0].toLowerCase() === words));
  for (const [parts, go] of found.slice(0, MAX_MATCHES)) {
    add(list, "button", {}, parts.filter(Boolean).join(" · ")).onclick = () => {
      endSearch();
      go();
    };
  }
  if (found.length > MAX_MATCHES) add(list, "span", {}, `and ${found.length - MAX_MATCHES} more`);
  if (!found.length) add(list, "span", {}, "Nothing has that name");
}

function endSearch() {
  byId("search").value = "";
  byId("search").blur();
  search();
}

const KEYS = {
  ArrowRight: stepRight,
  ArrowLeft: stepLeft,
  Escape: leave,
  Backspace: leave,
  f: () => fit(),
  r: () => stepTo(null, 0),
  "+": () => zoomBy(1.25),
  "-": () => zoomBy(0.8),
  "/": () => byId("search").focus(),
};
addEventListener("keydown", (event) => {
  if (event.target === byId("search")) {
    if (event.key === "Enter") byId("matches").querySelector("button")?.click();
    if (event.key === "Escape") endSearch();
  } else if (KEYS[event.key] && !event.ctrlKey && !event.metaKey && !event.altKey) {
    event.preventDefault();
    KEYS[event.key]();
  }
});
addEventListener("resize", () => fit(LEAST_ZOOM));
byId("search").oninput = search;
byId("forward").onclick = stepRight;
byId("backward").onclick = stepLeft;
byId("reset").onclick = KEYS.r;
byId("up").onclick = leave;
byId("fit").onclick = KEYS.f;

if (nan) {
  const { formula, line } = nodes[nan.node], alarm = byId("alarm");
  alarm.textContent = [nan.text + (formula && ` = ${formula}`), line].filter(Boolean).join(", at ");
  alarm.hidden = false;
  alarm.onclick = () => {
    goTo(nan.node);
    select(nan.node);
  };
}
enter(0);
byId("alarm").click();
