// Draws what /dashboard/data answers. Text enters the page only as text nodes; the policy refuses markup.

const POLL_MS = 2000;
const ANSWER_LIMIT_MS = 8000;
const DENSE_FROM = 17; // replicas, from which each is a bar and not a card
const MAX_PROBLEMS = 4;
const FULL_PERCENT = 95;
const KEY = "dpmesh-key";

const $ = (id) => document.getElementById(id);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (value) => (value == null ? "–" : compact.format(value >= 10 ? Math.round(value) : value));
const percent = (value) => (value == null ? "–" : `${Math.round(value)}%`);
const seconds = (value) => (value == null ? "–" : value < 1 ? `${count(value * 1000)} ms` : `${count(value)} s`);
const words = (name) => name.replaceAll("_", " ");

let view = null;
let chosenId = null;
let timer = 0;
let turn = 0;

function el(tag, classes, ...children) {
  const node = document.createElement(tag);
  node.className = classes;
  node.append(...children);
  return node;
}

function filled(node, share) {
  node.style.setProperty("--share", `${share}%`);
  return node;
}

function rows(records) {
  const row = (tag, cells) => el("tr", "", ...cells.map((cell) => el(tag, "", ...[cell].flat())));
  return [row("th", Object.keys(records[0] ?? {})), ...records.map((record) => row("td", Object.values(record)))];
}

// Leaves alone what has not changed, so that an error can be selected and copied.
function show(node, children) {
  const old = node.childNodes;
  if (old.length !== children.length || children.some((child, i) => !child.isEqualNode(old[i]))) {
    node.replaceChildren(...children);
  }
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

// `lines` are [series, label, tone, a value newer than the last sample], the main one first.
// One without a series is only a reading.
function plot(id, format, leastTop, lines) {
  const times = view.series.time_s;
  const span = Math.max(60, times.at(-1) - times[0] || 0);
  const ago = span < 180 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`;
  const plotted = lines.filter(([name]) => name);
  const top = roundUp(Math.max(leastTop, ...plotted.flatMap(([name]) => view.series[name])));
  const x = (i) => (100 - (100 * (times.at(-1) - times[i])) / span).toFixed(2);
  const paths = plotted.map(([name, , tone], rank) => {
    const runs = [[]];
    view.series[name].forEach((value, i) => {
      if (value == null) runs.push([]);
      else runs.at(-1).push([x(i), (100 - (100 * value) / top).toFixed(1)]);
    });
    const drawn = runs.filter((run) => run.length);
    const line = svg("path", { class: "line", d: drawn.map((run) => `M${run[0]}L${run.join("L")}`).join("") });
    const under = drawn.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
    return svg("g", { class: tone }, ...(rank ? [] : [svg("path", { class: "area", d: under })]), line);
  });
  const grid = svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" });
  const readings = lines.map(([name, label, tone, now = view.series[name].at(-1)]) =>
    el("span", tone, el("b", "", format(now)), label),
  );
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  $(id).replaceChildren(
    $(id).firstElementChild,
    el("div", "readings", ...readings),
    el("div", "plot", el("span", "top", format(top)), svg("svg", frame, grid, ...paths.reverse())),
    el("div", "axis", el("span", "", ago), el("span", "", "now")),
  );
}

function toneOf(replica) {
  if (replica.broken) return "broken";
  if (replica.state !== "ready") return "waiting";
  return replica.utilization >= FULL_PERCENT ? "full" : "use";
}

function tile(replica, dense) {
  const ready = replica.state === "ready";
  const reading = ready ? percent(replica.utilization) : words(replica.state);
  const node = filled(el("button", `tile ${toneOf(replica)}`), ready ? replica.utilization : 0);
  node.title = `${replica.id}: ${reading}`;
  node.dataset.id = replica.id;
  node.setAttribute("aria-pressed", replica.id === chosenId);
  const pair = (classes, left, right) => el("span", classes, el("span", "", left), el("span", "", right));
  const restarts = replica.restarts ? `${replica.restarts} restart${replica.restarts > 1 ? "s" : ""}` : "";
  if (dense) node.append(replica.broken ? "!" : "");
  else {
    node.append(
      pair("", el("b", "", replica.id), el("span", "state", ready ? reading : "")),
      el("i", "meter"),
      ready
        ? pair("faint", `${replica.running} running`, `${count(replica.output_tokens_per_s)} tok/s`)
        : pair("faint", el("span", "state", reading), restarts),
    );
  }
  return node;
}

function drawFleet() {
  const dense = view.replicas.length >= DENSE_FROM;
  const order = new Intl.Collator("en", { numeric: true }).compare;
  const sorted = view.replicas.toSorted((a, b) => order(a.host, b.host) || order(a.id, b.id));
  const focused = document.activeElement.dataset.id;
  const hosts = [...Map.groupBy(sorted, (replica) => replica.host)].map(([host, replicas]) => {
    const ready = replicas.filter((replica) => replica.state === "ready").length;
    const title = el("h3", "", host || "no host yet", el("span", "faint", `${ready}/${replicas.length} ready`));
    const tiles = el("div", "tiles", ...replicas.map((replica) => tile(replica, dense)));
    return el("div", replicas.length > 16 ? "host crowded" : "host", title, tiles);
  });
  $("hosts").className = dense ? "dense" : "";
  show($("hosts"), hosts);
  [...$("hosts").querySelectorAll(".tile")].find((node) => node.dataset.id === focused)?.focus({ preventScroll: true });
  const chosen = view.replicas.find((replica) => replica.id === chosenId);
  show($("chosen"), chosen ? details(chosen) : []);
}

function details(replica) {
  const record = {
    Replica: replica.id,
    State: el("span", `state ${toneOf(replica)}`, words(replica.state)),
    Running: count(replica.running),
    Headroom: count(replica.seq_headroom),
    "Queued tokens": count(replica.queued_tokens),
    KV: percent(replica.kv_percent),
    "Tokens/s": count(replica.output_tokens_per_s),
    "Cache hits": percent(replica.cache_hit_percent),
    Restarts: count(replica.restarts),
  };
  const error = replica.last_error && `. Last error: ${replica.last_error}`;
  const wait = replica.waiting_for && `. Pending: ${replica.waiting_for}`;
  const remark = el("p", "faint", `${replica.model} on the ${replica.engine} engine${wait}${error}`);
  return [el("table", "", ...rows([record])), remark];
}

function modelRecord(model) {
  const idle = ["waiting", model.replicas ? "not ready" : "no replicas"];
  const [tone, state] = model.full ? ["full", "full"] : model.ready_replicas ? ["ok", "has room"] : idle;
  return {
    Model: model.model,
    State: el("span", `state ${tone}`, state),
    Ready: `${model.ready_replicas} of ${model.replicas}`,
    Wanted: count(model.wanted_replicas),
    Utilisation: [percent(model.utilization), filled(el("i", `meter ${model.full ? "full" : "use"}`), model.utilization)],
    "Limited by": words(model.limiting_resource ?? "–").replace("kv", "KV"),
    Running: count(model.running),
    Waiting: count(model.queued_requests),
    "Queued tokens": count(model.queued_tokens),
  };
}

function drawProblems() {
  const broken = view.replicas.filter((replica) => replica.broken || replica.recovering);
  const lines = broken
    .slice(0, MAX_PROBLEMS)
    .map((r) => el("p", "", el("b", "", r.id), " ", el("b", "state", words(r.state)), " ", r.last_error));
  if (broken.length > MAX_PROBLEMS) lines.push(el("p", "faint", `and ${broken.length - MAX_PROBLEMS} more`));
  $("problems").hidden = !broken.length;
  show($("problems"), lines);
}

function eventLine(event) {
  const time = new Date(event.time_s * 1000).toLocaleTimeString("en-GB");
  return el("li", event.bad ? "broken" : "", el("time", "", time), el("span", "", event.text));
}

function announce(health, summary, note) {
  $("verdict").className = health;
  show($("summary"), [new Text(summary)]);
  $("note").textContent = note;
  document.title = `${summary} – dpmesh`;
}

function draw() {
  const madeUp = view.replicas.some((replica) => replica.engine === "sim");
  announce(view.health, view.summary, madeUp ? "sim engine: its tokens are made up" : "");
  drawProblems();
  plot("throughput", count, 10, [
    ["output_tokens_per_s", "output tokens/s", "use"],
    ["prefilled_tokens_per_s", "prefilled", "second"],
  ]);
  plot("first-token", seconds, 0.1, [
    ["first_token_p50_s", "median", "use"],
    ["first_token_p95_s", "p95", "second"],
  ]);
  const total = (name) => view.models.reduce((sum, model) => sum + model[name], 0);
  plot("queue", count, 4, [
    ["queued_requests", "waiting", "full", total("queued_requests")],
    ["", "running", "use", total("running")],
  ]);
  $("models").parentNode.hidden = !view.models.length;
  show($("models"), rows(view.models.map(modelRecord)));
  drawFleet();
  show($("events"), view.events.map(eventLine).reverse());
}

function askForKey(refusal) {
  sessionStorage.removeItem(KEY);
  view = null;
  announce("waiting", "This mesh needs a key", "");
  $("refusal").textContent = refusal;
  $("login").hidden = false;
  $("mesh").hidden = $("forget").hidden = true;
  $("key").focus();
}

async function ask(key) {
  try {
    const response = await fetch(`${location.pathname}/data`, {
      headers: key ? { authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(ANSWER_LIMIT_MS),
    });
    return { status: response.status, body: await response.json() };
  } catch {
    return {};
  }
}

async function refresh() {
  clearTimeout(timer);
  const key = sessionStorage.getItem(KEY);
  const mine = ++turn;
  const { status, body } = await ask(key);
  if (mine !== turn) return;
  if (status === 401) return askForKey(key ? "The shim does not know that key." : "");
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
  if (status === 200) view = body;
  $("login").hidden = true;
  $("forget").hidden = !key;
  $("mesh").hidden = !view;
  $("mesh").classList.toggle("stale", status !== 200);
  if (status === 200) return draw();
  const since = view ? `as of ${new Date(view.time_s * 1000).toLocaleTimeString("en-GB")}` : "";
  announce("down", body?.error?.message ?? "No answer from the shim or its scheduler", since);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is one word of ASCII characters.");
  sessionStorage.setItem(KEY, key);
  refresh();
});
$("forget").addEventListener("click", () => {
  sessionStorage.removeItem(KEY);
  location.reload();
});
$("hosts").addEventListener("click", (event) => {
  const id = event.target.closest(".tile")?.dataset.id;
  chosenId = id === chosenId ? null : id;
  drawFleet();
  $("chosen").scrollIntoView({ block: "nearest" });
});
document.addEventListener("visibilitychange", () => !document.hidden && $("login").hidden && refresh());
const legend = { use: "in use", full: "full", broken: "broken", waiting: "not ready" };
$("legend").append(...Object.entries(legend).map(([tone, label]) => el("span", tone, label)));
refresh();
