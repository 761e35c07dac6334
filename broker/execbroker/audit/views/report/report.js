"use strict";
// Text from the log reaches the page only as text nodes, which the policy's Trusted Types enforce.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const execs = content.execs.map(
  ([seq, parent, time, action, command, details, pid, status, duration], index) => ({
    seq, time, action, command, pid, status, duration, index, parent,
    details: content.details[details], children: [], depth: 0, folded: false, match: true, shown: true,
  }),
);
const roots = [];
for (const exec of execs) {
  exec.parent = execs[exec.parent];
  (exec.parent?.children ?? roots).push(exec);
  if (exec.parent) exec.depth = exec.parent.depth + 1;
}
const span = content.last - content.first;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
const number = (value) => value.toLocaleString("en");
const stamp = (time) => (time === null ? "" : new Date(time).toISOString().replace(/[TZ]/g, " ") + "UTC");
const tone = (action) => (["run", "escalate", "deny"].includes(action) ? action : "");
const failed = (exec) => exec.status !== "" && exec.status !== "0";
const having = (action) => execs.filter((exec) => exec.action === action);
const field = (name, value, className) =>
  element("div", className, element("dt", "", name), element("dd", "", value));
const fields = (values) =>
  Object.entries(values).filter(([, value]) => value).map(([name, value]) => field(name.replace("_", " "), value));

function seconds(value) {
  if (value === null) return "";
  if (value < 1) return `${Math.round(value * 1000)} ms`;
  if (value < 120) return `${value.toFixed(1)} s`;
  return value < 7200 ? `${(value / 60).toFixed(1)} min` : `${(value / 3600).toFixed(1)} h`;
}

function drawSummary() {
  const { state, detail, problems, facts } = content;
  document.title = `${facts.session ?? "empty log"} · ${document.title}`;
  byId("log").append(content.log);
  const box = byId("integrity");
  box.className = state === "intact" ? "run" : ["unsealed", "unverified"].includes(state) ? "escalate" : "deny";
  box.append(
    element("strong", "", state === "intact" ? "The log verifies: intact" : `The log does not verify: ${state}`),
    element("p", "", detail),
  );
  if (problems.length) box.append(element("p", "", problems.join("; ")));
  if (state !== "intact") box.append(element("p", "dim", "Every readable record is shown, signed or not. Others may be missing."));
  const escalated = having("escalate");
  const count = (name, list, className) => field(name, number(list.length), list.length ? className : "");
  byId("counts").append(
    count("Execs", execs),
    count("Escalated", escalated, "escalate"),
    count("On the host", execs.filter((exec) => exec.action !== "deny" && exec.details.where === "host"), "escalate"),
    count("Denied", having("deny"), "deny"),
    count("Failed", execs.filter(failed)),
    count("Faults", content.events.filter(([, event]) => event === "fault"), "deny"),
    field("Duration", seconds(span / 1000)),
  );
  byId("facts").append(...fields({ started: stamp(content.first), ...facts }));
}

function describe(exec, ...buttons) {
  const { decided_by, approval, where, grant, rule, reason, ...rest } = exec.details;
  const denied = exec.action === "deny";
  return [
    element("div", "heading",
      element("span", `badge ${tone(exec.action)}`, exec.action), element("code", "", exec.command), ...buttons),
    element("dl", "fields", ...fields({
      [denied ? "denied by" : "allowed by"]: decided_by, approval, where: denied ? "" : where,
      [denied ? "asked for" : "granted"]: grant || (where === "host" && exec.action === "escalate" ? "everything: no sandbox" : ""),
      rule, reason, status: exec.status, time: stamp(exec.time),
      ...(buttons.length ? {} : { duration: seconds(exec.duration), pid: exec.pid, ...rest }),
    })),
  ];
}

function execCard(exec) {
  const button = element("button", "", `Show #${exec.seq} in the tree`);
  button.onclick = () => reveal(exec);
  return element("article", `card ${tone(exec.action)}`, ...describe(exec, button));
}

function eventCard([seq, event, text]) {
  return element("article", event === "fault" ? "card deny" : "card",
    element("div", "heading", element("span", "badge", `#${seq} ${event}`), element("code", "", text)));
}

function drawList(id, items, card) {
  const more = element("button", "");
  let shown = 0;
  function extend(count) {
    const cards = items.slice(shown, (shown += count)).map(card);
    more.before(...cards);
    more.textContent = `Show more (${number(items.length - shown)} left)`;
    more.hidden = shown >= items.length;
    return cards[0];
  }
  more.onclick = () => {
    const first = extend(100);
    first.tabIndex = -1;
    first.focus();
  };
  byId(id).append(items.length ? more : element("p", "dim", "None."));
  extend(10);
}

function drawTimeline() {
  const SLOTS = 120;
  for (const action of ["run", "escalate", "deny"]) {
    const slots = Array.from({ length: SLOTS }, () => []);
    for (const exec of having(action)) {
      if (exec.time !== null) slots[Math.floor(((exec.time - content.first) / (span + 1)) * SLOTS)].push(exec);
    }
    const peak = Math.max(...slots.map((slot) => slot.length));
    const lane = element("div", `lane ${action}`, element("span", "", action));
    lane.role = "img";
    lane.ariaLabel = `${action}: at most ${peak} in ${seconds(span / SLOTS / 1000)}`;
    for (const slot of slots) {
      const bar = lane.appendChild(element("i", ""));
      if (!slot.length) continue;
      bar.style.height = `max(4px, ${(slot.length / peak) * 100}%)`;
      bar.title = `${number(slot.length)} from ${stamp(slot[0].time)}`;
      bar.onclick = () => reveal(slot[0]);
    }
    byId("timeline").append(lane);
  }
  const ticks = [0, 1, 2, 3, 4].map((quarter) => element("span", "", seconds((span * quarter) / 4000)));
  byId("timeline").append(element("div", "axis dim", ...ticks));
}

// The tree. Only the rows in view exist as elements.
const ROW = 24; // as in report.css
const PAGE = 20;
const MAX_EXTENT = 8e6; // browsers cap an element's height, so a longer tree scrolls faster
const MAX_INDENT = 24;
const tree = byId("tree");
let rows = [];
let selected;

function layOut() {
  rows = [];
  const stack = [...roots].reverse(); // a chain of execs can be deeper than the call stack
  while (stack.length) {
    const exec = stack.pop();
    if (!exec.shown) continue;
    rows.push(exec);
    if (!exec.folded) for (let i = exec.children.length; i--; ) stack.push(exec.children[i]);
  }
  byId("extent").style.height = `${Math.min(rows.length * ROW, MAX_EXTENT)}px`;
  drawRows();
}

const scale = () => Math.max(1, ((rows.length - PAGE) * ROW) / (MAX_EXTENT - PAGE * ROW));

function drawRows() {
  const offset = tree.scrollTop * scale();
  const first = Math.floor(offset / ROW);
  const inView = rows.slice(first, first + PAGE + 1);
  byId("rows").style.top = `${tree.scrollTop - (offset % ROW)}px`;
  byId("rows").replaceChildren(...inView.map(drawRow));
  if (inView.includes(selected)) tree.setAttribute("aria-activedescendant", `exec-${selected.index}`);
  else tree.removeAttribute("aria-activedescendant");
}

function drawRow(exec) {
  const arrow = element("span", "fold dim", exec.children.length ? (exec.folded ? "▸" : "▾") : "");
  arrow.style.marginLeft = `${Math.min(exec.depth, MAX_INDENT) * 16}px`;
  arrow.ariaHidden = true;
  const row = element("div", exec.match ? "row" : "row context",
    element("span", `badge ${tone(exec.action)}`, exec.action),
    arrow,
    element("span", "command", exec.command.slice(0, 400)),
    element("span", "failed", failed(exec) ? `exit ${exec.status}` : ""),
    element("span", "duration dim", seconds(exec.duration)));
  Object.assign(row, { id: `exec-${exec.index}`, role: "treeitem", ariaLevel: exec.depth + 1, ariaSelected: exec === selected });
  if (exec.children.length) row.ariaExpanded = !exec.folded;
  row.onclick = (event) => {
    if (event.target === arrow) fold(exec, !exec.folded);
    select(exec);
  };
  return row;
}

function fold(exec, folded) {
  exec.folded = folded;
  layOut();
}

function select(exec) {
  if (!exec) return;
  selected = exec;
  const top = rows.indexOf(exec) * ROW;
  const lowest = Math.ceil((top - (PAGE - 1) * ROW) / scale());
  tree.scrollTop = Math.min(Math.max(tree.scrollTop, lowest), Math.floor(top / scale()));
  byId("selected").hidden = false;
  byId("selected").replaceChildren(...describe(exec));
  drawRows();
}

function reveal(exec) {
  byId("search").value = byId("verdict").value = "";
  search();
  select(exec);
  tree.focus();
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = byId("verdict").value;
  let count = 0;
  for (const exec of execs) {
    if (words.length) exec.text ??= [exec.command, ...Object.values(exec.details)].join(" ").toLowerCase();
    const wanted = !verdict || (verdict === "failed" ? failed(exec) : exec.action === verdict);
    exec.shown = exec.match = wanted && words.every((word) => exec.text.includes(word));
    exec.folded = false;
    count += exec.match;
    for (let up = exec.parent; exec.match && up && !up.shown; up = up.parent) up.shown = true;
  }
  if (selected && !selected.shown) byId("selected").hidden = true;
  byId("matches").textContent = `${number(count)} of ${number(execs.length)} execs`;
  tree.scrollTop = 0;
  layOut();
}

tree.onscroll = drawRows;
tree.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const at = rows.indexOf(selected);
  const exec = rows[at];
  const move = (by) => select(rows[Math.max(0, Math.min(rows.length - 1, at + by))]);
  switch (event.key) {
    case "ArrowDown": move(1); break;
    case "ArrowUp": move(-1); break;
    case "PageDown": move(PAGE); break;
    case "PageUp": move(-PAGE); break;
    case "Home": move(-Infinity); break;
    case "End": move(Infinity); break;
    case "ArrowRight":
      if (exec?.folded) fold(exec, false);
      else if (!exec || exec.children.length) move(1);
      break;
    case "ArrowLeft":
      if (exec?.children.length && !exec.folded) fold(exec, true);
      else select(exec?.parent);
      break;
    default: return;
  }
  event.preventDefault();
};
byId("search").oninput = byId("verdict").onchange = search;
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  select(rows.find((exec) => exec.match));
  tree.focus();
};
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
};

drawSummary();
drawList("escalations", having("escalate"), execCard);
drawList("denials", having("deny"), execCard);
drawList("events", content.events, eventCard);
drawTimeline();
search();
