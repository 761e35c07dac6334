"use strict";
// Text from the log reaches the page only as text nodes, which the policy's Trusted Types enforce.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const { sessions } = content;
const many = sessions.length > 1;
const toNode = ([seq, parent, time, action, command, details, pid, session, kind, status, duration, sent, received]) => ({
  seq, time, action, command, pid, session, kind, status, duration, sent, received, parent,
  details: content.details[details], children: [], depth: 0, folded: false, match: true, shown: true,
});
const execs = content.execs.map(toNode);
const effects = content.effects.map(toNode); // connections, requests and changed files
const nodes = execs.concat(effects);
const roots = [];
const bySeq = new Map();
for (const [index, node] of nodes.entries()) {
  node.index = index;
  node.parent = execs[node.parent];
  (node.parent?.children ?? roots).push(node);
  if (node.parent) node.depth = node.parent.depth + 1;
  bySeq.set(`${node.session}:${node.seq}`, node);
}
const inOrder = (a, b) => a.session - b.session || a.seq - b.seq;
for (const list of [roots, ...execs.map((exec) => exec.children)]) list.sort(inOrder);
const span = content.last - content.first;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
const number = (value) => value.toLocaleString("en");
const stamp = (time) => (time === null ? "" : new Date(time).toISOString().replace(/[TZ]/g, " ") + "UTC");
const tone = (action) => (["run", "allow", "escalate", "deny", "refused"].includes(action) ? action : "");
const failed = (node) => (node.status !== "" && node.status !== "0") || Boolean(node.details.failure);
const refused = (node) => node.action === "deny" || node.action === "refused";
const place = (node) => (["connect", "request"].includes(node.kind) ? "network" : refused(node) ? "" : node.details.where ?? "");
const outside = (node) => ["grant", "host"].includes(place(node));
const having = (action) => execs.filter((exec) => exec.action === action);
const ofKind = (kind) => effects.filter((node) => node.kind === kind);
const sessionName = (index) => sessions[index].session.slice(0, 8) || `log ${index + 1}`;
const label = (session, seq) => [many && sessionName(session), seq && `#${seq}`].filter(Boolean).join(" ");
const programName = (exec) => (exec?.details.path ?? exec?.details.program ?? "unknown").split("/").pop();
const flagTone = (flag) => (flag === "writable" ? "" : ["outside", "failed-host", "unsealed", "unverified"].includes(flag) ? "escalate" : "deny");
const code = (text) => Object.assign(element("code", "clip", text), { title: text.slice(0, 1000) });
const tag = (text, className = "") => element("span", `tag ${className}`, text);
const link = (text, onclick) => Object.assign(element("button", "link mono", text), { onclick });
const linkTo = (node) => link(label(node.session, node.seq), () => reveal(node));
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

function bytes(value) {
  if (value === null) return "";
  const [unit, factor] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, factor]) => value >= factor) ?? [];
  return unit ? `${(value / factor).toFixed(1)} ${unit}` : `${value} B`;
}

function grouped(list, key) {
  const groups = new Map();
  for (const item of list) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return [...groups.values()];
}

function drawAttention() {
  for (const [flag, title] of Object.entries(content.flags)) {
    const flagged = [...sessions.entries()].filter(([, session]) => session.tally[flag]);
    if (!flagged.length) continue;
    const total = flagged.reduce((sum, [, session]) => sum + session.tally[flag], 0);
    const amount = total === 1 ? "" : ` · ${number(total)} times${flagged.length > 1 ? `, in ${number(flagged.length)} sessions` : ""}`;
    const list = element("ul", "");
    const card = element("article", `card ${flagTone(flag)}`, element("strong", "", title), element("span", "dim", amount), list);
    byId("attention").append(card);
    const causes = flagged.reverse().flatMap(([index, session]) => session.causes[flag].map((cause) => [index, ...cause]));
    drawSome(list, card, causes, 4, ([index, text, seq]) => {
      const node = bySeq.get(`${index}:${seq}`);
      return element("li", "", node ? linkTo(node) : link(sessionName(index), () => showSession(index)), code(text));
    });
  }
  if (!byId("attention").querySelector("article")) byId("attention").append(element("p", "dim", "Nothing is flagged."));
}

function drawIntegrity() {
  const box = byId("integrity");
  const bad = sessions.filter(({ state }) => state !== "intact");
  const doubtful = bad.every(({ state }) => ["unsealed", "unverified"].includes(state));
  box.className = !bad.length ? "run" : doubtful ? "escalate" : "deny";
  if (many) {
    const states = grouped(bad, ({ state }) => state).map((group) => `; ${number(group.length)} ${group[0].state}`);
    box.append(element("strong", "", `${number(sessions.length - bad.length)} of ${number(sessions.length)} logs are intact${states.join("")}`));
  } else {
    const [{ state, detail, problems }] = sessions;
    box.append(
      element("strong", "", bad.length ? `The log does not verify: ${state}` : "The log verifies: intact"),
      element("p", "", detail),
    );
    if (problems.length) box.append(element("p", "", problems.join("; ")));
  }
  if (bad.length) box.append(element("p", "dim", "Every readable record is shown, signed or not. Others may be missing."));
}

function drawSummary() {
  const title = many ? `${number(sessions.length)} sessions` : sessions[0].session || "empty log";
  document.title = `${title} · ${document.title}`;
  byId("log").append(many ? `${title}, from ${stamp(content.first)} to ${stamp(content.last)}` : sessions[0].log);
  const count = (name, list, className) => field(name, number(list.length), list.length ? className : "");
  byId("counts").append(
    count("Execs", execs),
    count("Escalated", having("escalate"), "escalate"),
    count("No sandbox", execs.filter((exec) => place(exec) === "host"), "escalate"),
    count("Denied", having("deny"), "deny"),
    count("Connections", ofKind("connect")),
    field("Requests", number(sessions.reduce((sum, session) => sum + session.requests, 0))),
    count("Pushes", ofKind("request").filter((node) => node.details.request === "push" && !refused(node))),
    count("File changes", ofKind("file").filter((node) => !refused(node))),
    count("Failed", execs.filter(failed)),
    count("Faults", content.events.filter(([, event]) => event === "fault"), "deny"),
    field(many ? "Period" : "Duration", seconds(span / 1000)),
  );
  if (!many) byId("facts").append(...fields({ started: stamp(content.first), session: sessions[0].session, ...sessions[0].facts }));
}

// A heading that starts with # is that of a column of numbers. A section with no rows is hidden.
function drawTable(id, headings, items, cells) {
  byId(id).hidden = !items.length;
  const cell = (name, column, value) => element(name, headings[column][0] === "#" ? "count" : "", ...[value].flat());
  const head = element("tr", "", ...headings.map((text, column) => cell("th", column, text.replace("#", ""))));
  const body = element("tbody", "");
  byId(id).append(element("div", "panel table", element("table", "", element("thead", "", head), body)));
  drawSome(body, byId(id), items, 10, (item) => element("tr", "", ...cells(item).map((value, column) => cell("td", column, value))));
}

function drawTables() {
  const tally = (list, test, className = "") => {
    const count = list.filter(test).length;
    return count ? element("span", className && `badge ${className}`, number(count)) : "";
  };
  const flags = Object.keys(content.flags);
  const urgency = (session) => (session.flags.length ? flags.indexOf(session.flags[0]) : flags.length);
  drawTable("sessions", ["Session", "Started (UTC)", "Workspace", "Agent or command", "#Execs", "Flags"],
    many ? [...sessions.entries()].reverse().sort(([, a], [, b]) => urgency(a) - urgency(b)) : [],
    ([index, each]) => [
      link(sessionName(index), () => showSession(index)), tag(each.started.slice(0, 16).replace("T", " ")),
      code(each.workspace ?? ""), code(each.agent ?? (each.command || each.log)), number(each.execs),
      each.flags.map((flag) => tag(flag, flagTone(flag))),
    ]);

  const at = (where) => (exec) => place(exec) === where;
  const written = (exec) => exec.details.origin?.startsWith("written");
  const tests = [at("host"), written, at("grant"), refused, () => true];
  const programs = grouped(execs, ({ details }) => `${details.program}\n${details.sha256 ?? ""}`)
    .map((group) => ({ group, rank: tests.findIndex((test) => group.some(test)) }))
    .sort((a, b) => a.rank - b.rank || b.group.length - a.group.length);
  drawTable("programs", ["Program", "SHA-256", "Origin", "#Sandbox", "#Grant", "#No sandbox", "#Denied", "First"], programs,
    ({ group }) => {
      const first = group.find(written) ?? group[0];
      const { program = "", sha256 = "", origin = "" } = first.details;
      return [
        code(program), Object.assign(tag(sha256.slice(0, 12), "mono"), { title: sha256 }), tag(origin, written(first) ? "deny" : ""),
        tally(group, at("sandbox")), tally(group, at("grant"), "escalate"), tally(group, at("host"), "escalate"),
        tally(group, refused, "deny"), linkTo(group[0]),
      ];
    });

  const sum = (list, name) => bytes(list.reduce((total, node) => (node[name] === null ? total : total + node[name]), null));
  const refusedFirst = (a, b) => b.some(refused) - a.some(refused) || b.length - a.length;
  drawTable("hosts", ["Host", "Programs", "#Allowed", "#Refused", "#Failed", "#Sent", "#Received", "First"],
    grouped(ofKind("connect"), (node) => node.details.host).sort(refusedFirst),
    (group) => [
      code(group[0].details.host), code([...new Set(group.map((node) => programName(node.parent)))].join(", ")),
      tally(group, (node) => !refused(node)), tally(group, refused, "deny"), tally(group, failed, "escalate"),
      sum(group, "sent"), sum(group, "received"), linkTo(group[0]),
    ]);

  // An allowed read is left to the tree, unless a person was asked about it.
  const notable = (node) => refused(node) || node.details.request !== "read" || node.details.approval === "approved";
  const alike = (node) => [node.action, node.command, node.details.credential, programName(node.parent)].join("\n");
  drawTable("requests", ["Request", "", "Credential", "Program", "#Times", "First"],
    grouped(ofKind("request").filter(notable), alike).sort((a, b) => refused(b[0]) - refused(a[0])),
    (group) => [
      code(group[0].command), refused(group[0]) ? tag("refused", "deny") : "", code(group[0].details.credential ?? ""),
      code(programName(group[0].parent)), number(group.length), linkTo(group[0]),
    ]);

  drawTable("files", ["Change", "", "By", "Record"], ofKind("file").sort((a, b) => refused(b) - refused(a)),
    (node) => [code(node.command), refused(node) ? tag("refused", "deny") : "", code(node.parent?.command ?? "unknown"), linkTo(node)]);
}

function describe(exec, ...buttons) {
  const { decided_by, approval, answered, where, grant, rule, failure, reason, ...rest } = exec.details;
  const denied = refused(exec);
  return [
    element("div", "heading",
      element("span", `badge ${tone(exec.action)}`, exec.action), element("code", "", exec.command), ...buttons),
    element("dl", "fields", ...fields({
      [denied ? "denied by" : "allowed by"]: decided_by, approval, answered, where: denied ? "" : where,
      [denied ? "asked for" : "granted"]: grant || (where === "host" && exec.action === "escalate" ? "everything: no sandbox" : ""),
      rule, reason, status: exec.status, failure, time: stamp(exec.time),
      ...(buttons.length ? {} : { duration: seconds(exec.duration), sent: bytes(exec.sent), received: bytes(exec.received), pid: exec.pid, ...rest }),
    })),
  ];
}

function execCard(exec) {
  const button = element("button", "", `Show ${label(exec.session, exec.seq)} in the tree`);
  button.onclick = () => reveal(exec);
  return element("article", `card ${tone(exec.action)}`, ...describe(exec, button));
}

function eventCard([seq, event, text, session]) {
  return element("article", event === "fault" ? "card deny" : "card",
    element("div", "heading", element("span", "badge", `${label(session, seq)} ${event}`), element("code", "", text)));
}

// Draws the first `initial` items in `list`, and a button in `section` for the rest.
function drawSome(list, section, items, initial, draw) {
  const more = section.appendChild(element("button", ""));
  let shown = 0;
  function extend(count) {
    const drawn = items.slice(shown, (shown += count)).map(draw);
    list.append(...drawn);
    more.textContent = `Show more (${number(items.length - shown)} left)`;
    more.hidden = shown >= items.length;
    return drawn[0];
  }
  more.onclick = () => {
    const first = extend(100);
    first.tabIndex = -1;
    first.focus();
  };
  extend(initial);
}

function drawList(id, items, card) {
  if (items.length) drawSome(byId(id).appendChild(element("div", "")), byId(id), items, 10, card);
  else byId(id).append(element("p", "dim", "None."));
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
    element("span", outside(exec) ? "place escalate" : "place", place(exec)),
    arrow,
    element("span", "command", exec.command.slice(0, 400)),
    element("span", "failed", !failed(exec) ? "" : exec.status ? `exit ${exec.status}` : "failed"),
    element("span", "dim", many && !exec.parent ? sessionName(exec.session) : ""),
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
  byId("search").value = byId("verdict").value = byId("session").value = "";
  search();
  select(exec);
  tree.focus();
}

function showSession(index) {
  byId("search").value = byId("verdict").value = "";
  byId("session").value = index;
  search();
  tree.focus();
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = byId("verdict").value;
  const session = byId("session").value;
  const tests = { "": () => true, failed, outside, deny: refused };
  const chosen = tests[verdict] ?? ((node) => node.action === verdict || node.kind === verdict);
  let count = 0;
  for (const exec of nodes) {
    if (words.length) exec.text ??= [exec.command, ...Object.values(exec.details)].join(" ").toLowerCase();
    const wanted = chosen(exec) && (!session || exec.session === Number(session));
    exec.shown = exec.match = wanted && words.every((word) => exec.text.includes(word));
    exec.folded = false;
    count += exec.match;
    for (let up = exec.parent; exec.match && up && !up.shown; up = up.parent) up.shown = true;
  }
  if (selected && !selected.shown) byId("selected").hidden = true;
  byId("matches").textContent = `${number(count)} of ${number(nodes.length)} ${effects.length ? "records" : "execs"}`;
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
byId("search").oninput = byId("verdict").onchange = byId("session").onchange = search;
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

byId("session").hidden = !many;
for (const index of sessions.keys()) byId("session").append(new Option(sessionName(index), index));
drawAttention();
drawIntegrity();
drawSummary();
drawTables();
drawList("escalations", having("escalate"), execCard);
drawList("denials", having("deny"), execCard);
drawList("events", content.events, eventCard);
drawTimeline();
search();
