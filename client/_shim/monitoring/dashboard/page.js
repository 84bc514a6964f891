// Draws what /dashboard/data answers. Text enters the page only as text nodes; the policy refuses markup.

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 5000; // the title still gives the verdict
const ANSWER_LIMIT_MS = 5000;
const DENSE_FROM = 17; // replicas, from which each is a bar and not a card
const MAX_PROBLEMS = 4;
const FULL_PERCENT = 95;
const ROLE_VERBS = { prefill: "in prefill", decode: "in decode" };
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

// Each cell carries its heading, which a narrow screen shows beside it.
function rows(records) {
  const cell = ([label, content]) => {
    const node = el("td", "", el("span", "", ...[content].flat()));
    node.dataset.label = label;
    return node;
  };
  const headings = el("tr", "headings", ...Object.keys(records[0] ?? {}).map((label) => el("th", "", label)));
  return [headings, ...records.map((record) => el("tr", "", ...Object.entries(record).map(cell)))];
}

// Changes the nodes that are there, since replacing one would lose a click, the focus or a selection on it.
function show(node, children) {
  children.forEach((child, i) => {
    const old = node.childNodes[i];
    if (!old) node.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Text) old.data = child.data;
    else {
      for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        if (name === "style") old.style.cssText = value; // the policy refuses it as an attribute
        else old.setAttribute(name, value);
      }
      show(old, [...child.childNodes]);
    }
  });
  while (node.childNodes.length > children.length) node.lastChild.remove();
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

function tile(replica, dense, namesModel) {
  const ready = replica.state === "ready";
  const reading = ready ? percent(replica.utilization) : words(replica.state);
  const node = filled(el("button", `tile ${toneOf(replica)}`), ready ? replica.utilization : 0);
  node.title = `${replica.id} (${replica.model}): ${reading}`;
  node.dataset.id = replica.id;
  node.setAttribute("aria-pressed", replica.id === chosenId);
  const pair = (classes, left, right) => el("span", classes, el("span", "", left), el("span", "", right));
  const restarts = replica.restarts ? `${replica.restarts} restart${replica.restarts > 1 ? "s" : ""}` : "";
  if (dense) node.append(replica.broken ? "!" : "");
  else {
    node.append(
      pair("", el("b", "", replica.id), el("span", "state", ready ? reading : "")),
      ...(namesModel ? [el("span", "faint model", el("span", "", replica.model))] : []),
      el("i", "meter"),
      ready
        ? pair("faint", `${replica.running} ${ROLE_VERBS[replica.role] ?? "running"}`, `${count(replica.output_tokens_per_s)} tok/s`)
        : pair("faint", el("span", "state", reading), restarts),
    );
  }
  return node;
}

function drawFleet() {
  const dense = view.replicas.length >= DENSE_FROM;
  const order = new Intl.Collator("en", { numeric: true }).compare;
  const sorted = view.replicas.toSorted((a, b) => order(a.host, b.host) || order(a.model, b.model) || order(a.id, b.id));
  const hosts = [...Map.groupBy(sorted, (replica) => replica.host)].map(([host, replicas]) => {
    const ready = replicas.filter((replica) => replica.state === "ready").length;
    const title = el("h3", "", host || "no host yet", el("span", "faint", `${ready}/${replicas.length} ready`));
    const tiles = el("div", "tiles", ...replicas.map((replica) => tile(replica, dense, view.models.length > 1)));
    return el("div", replicas.length > 16 ? "host crowded" : "host", title, tiles);
  });
  $("hosts").className = dense ? "dense" : "";
  show($("hosts"), hosts);
  const chosen = view.replicas.find((replica) => replica.id === chosenId);
  show($("chosen"), chosen ? details(chosen) : []);
}

// A column that appears once any replica has fetched KV. Its shares count from each replica's start.
function cacheSources(replicas) {
  if (!view.replicas.some(({ cached_tokens }) => cached_tokens.host || cached_tokens.peer)) return {};
  const total = (source) => replicas.reduce((sum, replica) => sum + replica.cached_tokens[source], 0);
  const all = total("gpu") + total("host") + total("peer");
  const shares = ["gpu", "host", "peer"].map((source) => Math.round((100 * total(source)) / all));
  return { "GPU/host/peer hits": all ? `${shares.join("/")}%` : "–" };
}

function details(replica) {
  const record = {
    Replica: replica.id,
    State: el("span", `state ${toneOf(replica)}`, words(replica.state)),
    ...(replica.role && { Role: replica.role }),
    Running: count(replica.running),
    Headroom: count(replica.seq_headroom),
    "Queued tokens": count(replica.queued_tokens),
    KV: percent(replica.kv_percent),
    "Tokens/s": count(replica.output_tokens_per_s),
    "Cache hits": percent(replica.cache_hit_percent),
    ...cacheSources([replica]),
    Restarts: count(replica.restarts),
  };
  const error = replica.last_error && `. Last error: ${replica.last_error}`;
  const wait = replica.waiting_for && `. Pending: ${replica.waiting_for}`;
  const remark = el("p", "faint", `${replica.model} on the ${replica.engine} engine${wait}${error}`);
  return [el("table", "", ...rows([record])), remark];
}

// Rounded down, so that a near miss does not look like the goal.
function attainment(slo) {
  if (!slo) return "–";
  const met = slo.attainment == null ? "–" : `${Math.floor(1000 * slo.attainment + 1e-9) / 10}%`;
  const node = el("span", slo.missed ? "state slow" : "", `${met} (goal ${+(100 * slo.share).toFixed(3)}%)`);
  node.title = `TTFT ${seconds(slo.ttft_s)} plus ${slo.prefill_factor} times the prefill, TPOT ${seconds(slo.tpot_s)}`;
  return node;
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
    ...cacheSources(view.replicas.filter((replica) => replica.model === model.model)),
    "SLO met": attainment(model.slo),
  };
}

function drawProblems() {
  const line = (name, state, text) => el("p", "", el("b", "", name), " ", el("b", "state", state), " ", text);
  const all = [
    ...view.warnings.map((warning) => el("p", "", warning)),
    ...view.replicas.filter((r) => r.broken || r.recovering).map((r) => line(r.id, words(r.state), r.last_error)),
    ...view.lost.map((r) => line(r.id, "lost", `It served ${r.model} on ${r.host}, and vanished without being stopped.`)),
  ];
  const rest = all.length > MAX_PROBLEMS ? [el("p", "faint", `and ${all.length - MAX_PROBLEMS} more`)] : [];
  $("problems").hidden = !all.length;
  show($("problems"), [...all.slice(0, MAX_PROBLEMS), ...rest]);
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
  timer = setTimeout(refresh, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  $("login").hidden = true;
  $("forget").hidden = !key;
  if (status !== 200) return doubt(body?.error?.message ?? `${view ? "Out of date" : "Unknown"}: this shim does not answer`);
  if (body.time_s) view = body; // a shim that has never heard its scheduler has nothing to draw
  if (view) draw();
  if (body.reasons.includes("scheduler_unheard")) return doubt(body.summary, body.health);
  const madeUp = view.replicas.some((replica) => replica.engine === "sim");
  announce(view.health, view.summary, madeUp ? "sim engine: its tokens are made up" : "");
  $("mesh").hidden = false;
  $("mesh").classList.remove("stale");
}

// What is on the page stays, greyed, with its time.
function doubt(summary, health = view ? "stale" : "unknown") {
  announce(health, summary, view ? `as of ${new Date(view.time_s * 1000).toLocaleTimeString("en-GB")}` : "");
  $("mesh").hidden = !view;
  $("mesh").classList.add("stale");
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
// A browser stops the timers of a tab that has long been in the background.
document.addEventListener("freeze", () => $("login").hidden && doubt("Out of date: this tab is asleep"));
const legend = { use: "in use", full: "full", broken: "broken", waiting: "not ready" };
$("legend").append(...Object.entries(legend).map(([tone, label]) => el("span", tone, label)));
refresh();
