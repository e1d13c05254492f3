"use strict";

function make(tag, content, attributes = {}) {
  const node = Object.assign(document.createElement(tag), attributes);
  node.append(...[content].flat());
  return node;
}

const fill = (id, nodes) => document.getElementById(id).replaceChildren(...[nodes].flat());
const fixed = (value, digits) => (value == null ? "" : value.toFixed(digits));
const size = (bytes) => (bytes < 2 ** 30 ? `${fixed(bytes / 2 ** 20, 0)} MiB` : `${fixed(bytes / 2 ** 30, 1)} GiB`);
const when = (time) => new Date(time).toLocaleString();

function median(requests, source) {
  const times = requests.filter((r) => r.source === source).map((r) => r.first_token_seconds);
  return times.length ? `${fixed(times.sort((a, b) => a - b)[times.length >> 1], 2)} s` : "–";
}

function figures(status, timed) {
  const { totals, memory, cache } = status;
  const tokens = totals.cached + totals.recomputed;
  const cards = (memory?.gpu_free_bytes ?? []).map((free, i) => `, GPU ${i} ${size(free)}`).join("");
  return [
    ["hit rate", tokens ? `${fixed((100 * totals.cached) / tokens, 1)}%` : "–", `of ${tokens.toLocaleString()} prompt tokens`],
    ["median first token", median(timed, "memory"), `from disk ${median(timed, "disk")}, cold ${median(timed, "none")}`],
    ["engine's memory", memory ? size(memory.engine_bytes) : "–", `gateway ${size(status.gateway_bytes)}` + (memory ? `; free: RAM ${size(memory.free_bytes)}${cards}` : "")],
    ["cache on disk", cache.max_bytes ? size(cache.bytes) : "off", `${cache.snapshots} snapshots, up to ${size(cache.max_bytes)}`],
    ["crashes", `${totals.crashes}`, `in ${totals.requests} requests; ${status.queued} waiting`],
  ].map(([name, ...values]) => make("div", [make("dt", name), ...values.map((v) => make("dd", v))]));
}

function bar(request) {
  const node = make("i", [], { className: request.source, title: `${fixed(request.first_token_seconds, 3)} s` });
  node.style.height = `${Math.min(100, Math.max(2, 20 * Math.log10(request.first_token_seconds / 0.003)))}%`;
  return node;
}

function row(r) {
  const counts = [r.cached, r.recomputed, r.generated].map((count) => fixed(count, 0));
  const cells = [new Date(r.time).toLocaleTimeString(), r.outcome, r.source, ...counts];
  cells.push(fixed(r.first_token_seconds, 3), fixed(r.speed_pp, 1), fixed(r.speed_tg, 1));
  cells.push(r.fell_back ? "full list" : fixed(r.lookups, 0));
  return make("tr", cells.map((cell) => make("td", cell)));
}

function cause([name, { misses, tokens, seconds }]) {
  const cost = `${tokens.toLocaleString()} tokens in ${misses} ${misses === 1 ? "miss" : "misses"}`;
  return make("div", [make("dt", name), make("dd", `${fixed(seconds, 1)} s`), make("dd", cost)]);
}

function miss(m) {
  const cost = `${m.tokens.toLocaleString()} tokens and ${fixed(m.seconds, 2)} s`;
  const line = `${when(m.time)}: ${m.cause} from token ${m.token.toLocaleString()}, costing ${cost}. ${m.evidence}`;
  return make("li", [line, make("small", m.advice)]);
}

function crash(c) {
  const during = c.requests.map((r) => `During ${r.route}` + (r.bytes ? ` of ${r.bytes} bytes` : "") + (r.tokens ? `, ${r.tokens} tokens` : ""));
  return make("li", [`${when(c.time)}: ${c.summary}`, ...[...during, ...c.system, ...c.findings.map((f) => `${f.id}: ${f.advice}`), c.record ?? ""].map((line) => make("small", line))]);
}

async function refresh() {
  let state = "unreachable";
  try {
    const status = await (await fetch(`${location.origin}/eke/status`)).json();
    const timed = status.requests.filter((r) => r.first_token_seconds != null);
    fill("model", status.model);
    fill("source", `with ${status.source}`);
    fill("figures", figures(status, timed));
    fill("bars", timed.slice(-80).map(bar));
    fill("requests", status.requests.slice(-15).reverse().map(row));
    fill("causes", Object.entries(status.miss_totals).sort((a, b) => b[1].seconds - a[1].seconds).map(cause));
    fill("misses", status.misses.slice(-8).reverse().map(miss));
    fill("crashes", status.crashes.reverse().map(crash));
    fill("events", status.events.reverse().map((e) => make("li", `${when(e.time)}: ${e.text}`)));
    state = status.state;
  } finally {
    fill("state", make("span", state, { className: state === "ready" ? "memory" : "down" }));
    setTimeout(refresh, 2000);
  }
}

refresh();
