// Each part of the page, from the answers of the admin API.

import { chart, span, top } from "./charts.js";
import { make, plain } from "./dom.js";

/**
 * @typedef {{limit: string, key: string, key_id: string, count?: number, capacity?: number | null,
 *   remaining?: number | null, banned_ms?: number | null}} Key
 * @typedef {{name: string, summary: string | null, shadow: boolean, has_matched: boolean, missing_key: number,
 *   unheard: number, lacks_signal: boolean, rate: number | null, concurrency: number | null, in_flight: number | null,
 *   waiting: number | null, open_breakers: number | null, heaviest: Key[], most_refused: Key[]}} Limit
 * @typedef {{second: number, requests: number[], backend_requests: number, backend_errors: number,
 *   p95_ms: number | null, p99_ms: number | null, limits: Record<string, [number, number, number | null]>}} Point
 * @typedef {{kind: string, to?: Record<string, unknown>}} Effect
 * @typedef {{id: string, limit: string, key: string, effect: Effect, until: string}} Control
 * @typedef {{time: string, limit: string | null, key: string | null, method: string | null, path: string | null,
 *   tenant?: string, ip: string | null, status: number, shadow: boolean}} Refusal
 * @typedef {{time: string, audit: string, limit: string, key: string, from: string, reason: string | null}} Action
 * @typedef {{version: string, has_backend: boolean, limits: Limit[], controls: Control[], refusals: Refusal[],
 *   audit: Action[], history: Point[], memory: {keys: number, bytes: number, evictions: number},
 *   failed_saves: number, fresh_starts: {time: string, limit: string, reason: string}[],
 *   policy: {file: string, version: string, description: string | null, reload_error: string | null},
 *   redis: {trouble: string | null, nodes: number, p99_ms: number | null, local_share: number} | null}} Status
 * @typedef {{allowed: boolean, settled: string | null, ignored: string[], limits: {name: string, applies: boolean,
 *   refuses: boolean, reason: string, key: Key | null}[]}} Explanation
 */

/** How many seconds the figures beside a chart are the mean of. */
const LATELY = 5;
/** A policy may have a thousand limits. */
const MAX_CARDS = 24;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @param {number} value */
const number = (value) => compact.format(value);
/** @param {number} share */
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
/** @param {string} time */
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
/** @param {number[]} values */
const sum = (values) => values.reduce((total, value) => total + value, 0);
/** @param {number[]} values */
const lately = (values) => sum(values.slice(-LATELY)) / Math.max(1, Math.min(LATELY, values.length));
/** @param {number} part @param {number} whole */
const shareOf = (part, whole) => (whole > 0 ? part / whole : 0);
/** @param {string} colour @param {string} text */
const pill = (colour, text) => plain(`span.pill.${colour}`, text);
/** @param {string} label @param {Record<string, string>} order What `main.js` sends when it is pressed. */
const button = (label, { action, ...order }) =>
  make("button", { type: "button", "data-action": action, "data-order": JSON.stringify(order) }, label);

/** @param {string} tag @param {string[]} headings Each with its classes after a bar. @param {Element[]} rows */
function table(tag, headings, rows) {
  const cells = headings.map((heading) => heading.split("|")).map(([text, classes]) => plain(`th.${classes ?? ""}`, text));
  return plain(tag, plain("tr", cells), rows);
}

/** @param {Status} status */
export function health({ redis, policy, version }) {
  const nodes = redis && `${redis.nodes} ${redis.nodes === 1 ? "node" : "nodes"}`;
  return [
    pill("good", "● live"),
    redis ? pill(redis.trouble ? "bad" : "good", redis.trouble ? "Redis is down" : `Redis, ${nodes}`) : pill("", "in memory"),
    pill(policy.reload_error ? "bad" : "", `policy ${policy.version.slice(0, 8)}`),
    pill("", `v${version}`),
  ];
}

/** @param {Status} status */
export function alerts({ redis, policy, memory, limits, failed_saves, fresh_starts }) {
  const open = limits.filter((limit) => limit.open_breakers).map((limit) => limit.name);
  return [
    policy.reload_error && ["The last reload failed, and the old policy is in force.", policy.reload_error],
    redis?.trouble && ["Redis cannot be reached, and on_store_error decides.", redis.trouble],
    open.length > 0 && ["A breaker is open.", open.join(", ")],
    memory.evictions > 0 && ["Memory has been at its cap.", `${number(memory.evictions)} counters in use were dropped.`],
    failed_saves > 0 && ["Saves of the state file have failed.", "The server's log says why."],
    ...fresh_starts.map(({ time, limit, reason }) => [
      `The usage of ${limit} started fresh.`,
      `On ${new Date(time).toLocaleString("en-GB")}, ${reason}.`,
    ]),
  ].map((alert) => alert && plain("div.card.alert", plain("b", alert[0]), " ", alert[1]));
}

/** @param {Status} status @param {Point[]} history */
export function overview({ has_backend, redis, memory }, history) {
  /** @param {string} title @param {string} figure @param {string} unit @param {import("./dom.js").Child} below */
  const tile = (title, figure, unit, below) =>
    plain("div.card", plain("h3", title), plain("div.figure", figure, plain("small", ` ${unit}`)), below);
  /** @param {string} label @param {...import("./charts.js").Series} series */
  const spark = (label, ...series) => chart(series, label, "small");
  const [all, limited] = [history.map((point) => sum(point.requests)), history.map((point) => point.requests[1])];
  const [calls, errors] = [history.map((point) => point.backend_requests), history.map((point) => point.backend_errors)];
  const latest = history.slice(-LATELY).findLast((point) => point.p95_ms !== null);
  return [
    tile("Requests", number(lately(all)), "a second", spark("Requests", { values: all, colour: "good" })),
    tile("Share of 429s", percent(shareOf(lately(limited), lately(all))), `${number(lately(limited))} a second`,
      spark("Share of 429s", { values: all.map((count, nth) => 100 * shareOf(limited[nth], count)), colour: "bad" })),
    has_backend && tile("Backend errors", percent(shareOf(lately(errors), lately(calls))), `${number(lately(errors))} a second`,
      spark("Backend errors", { values: errors, colour: "bad" })),
    has_backend && tile("Backend p95 / p99", latest ? `${number(latest.p95_ms ?? 0)} / ${number(latest.p99_ms ?? 0)}` : "–", "ms",
      spark("Backend latency", { values: history.map((point) => point.p99_ms), colour: "other" },
        { values: history.map((point) => point.p95_ms), colour: "good" })),
    redis
      ? tile("Redis p99", redis.p99_ms === null ? "–" : number(redis.p99_ms), "ms",
        plain("p.quiet", `${percent(redis.local_share)} of decisions needed no call`))
      : tile("Keys", number(memory.keys), "in memory", plain("p.quiet", `${number(memory.bytes / 1024)} KiB`)),
  ];
}

/** @param {Key} key */
function left({ capacity, remaining, banned_ms }) {
  if (banned_ms) return [pill("bad", "banned")];
  if (typeof capacity !== "number" || typeof remaining !== "number") return ["–"];
  const scale = { max: `${capacity}`, low: `${capacity / 10}`, high: `${capacity / 3}`, optimum: `${capacity}` };
  return [make("meter", { ...scale, value: `${remaining}` }), `${number(remaining)} / ${number(capacity)}`];
}

/** @param {Key} key */
function keyButtons({ limit, key_id, key, banned_ms }) {
  const order = { limit, key_id, subject: `${limit}: ${key || "the shared counter"}` };
  return [
    button("Reset", { action: "reset", ...order }),
    button("Override", { action: "override", ...order }),
    key !== "" && (banned_ms ? button("Unban", { action: "unban", ...order }) : button("Ban", { action: "ban", ...order })),
  ];
}

/** @param {string} title @param {Key[]} keys */
function keyTable(title, keys) {
  const rows = keys.map((key) => plain("tr",
    plain("td.key", key.key || "(shared)"),
    plain("td.number", number(key.count ?? 0)),
    plain("td.number", left(key)),
    plain("td.actions", keyButtons(key))));
  return keys.length > 0 && table("table.keys", [title, "Lately|number", "Left|number", "|actions"], rows);
}

/** @param {Limit} limit @param {Point[]} history */
function limitCard(limit, history) {
  const points = history.map((point) => (Object.hasOwn(point.limits, limit.name) ? point.limits[limit.name] : null));
  const [allowed, refused] = [0, 1].map((nth) => points.map((point) => point?.[nth] ?? 0));
  const lowest = points.map((point) => point?.[2] ?? null);
  const series = [
    { values: allowed, colour: "good" },
    { values: refused, colour: "bad" },
    { values: lowest, colour: "warn", isShare: true },
  ];
  const least = lowest.slice(-LATELY).findLast((share) => share !== null);
  /** @param {string} colour @param {string} label @param {string} value */
  const entry = (colour, label, value) => plain(`span.${colour}`, `${label} `, plain("b", value));
  return make("article.card.limit", { "data-limit": limit.name },
    plain("div",
      plain("div.row.spread",
        plain("div.row", plain("h2", limit.name),
          limit.shadow && pill("other", "shadow"),
          limit.rate !== null && pill("quiet", `${number(limit.rate)}/s in force`),
          limit.in_flight !== null && pill("quiet", `${limit.in_flight} in flight${limit.concurrency === null ? "" : `, limit ${limit.concurrency}`}`),
          limit.unheard > 0 && pill("warn", `${number(limit.unheard)} not reported by their gateway`),
          limit.lacks_signal && pill("warn", "adapt has no signal"),
          Boolean(limit.waiting) && pill("warn", `${limit.waiting} waiting`),
          Boolean(limit.open_breakers) && pill("bad", "open"),
          limit.missing_key > 0 && pill("quiet", `${number(limit.missing_key)} had no key`)),
        !limit.shadow && button("Put in shadow", { action: "shadow", limit: limit.name, subject: limit.name })),
      plain("p.quiet", limit.summary)),
    plain("div",
      plain("div.row.spread.axis", plain("span", `${number(top(series))}/s`), plain("span", `last ${span(history.length)} s`)),
      chart(series, `Allowed and refused by ${limit.name}`),
      plain("div.row.legend",
        entry("good", "● allowed", `${number(lately(allowed))}/s`),
        entry("bad", limit.shadow ? "● would refuse" : "● refused", `${number(lately(refused))}/s`),
        entry("quiet", "share refused", percent(shareOf(lately(refused), lately(allowed) + lately(refused)))),
        entry("warn", "┅ emptiest key has", typeof least === "number" ? percent(least) : "–"))),
    plain("div", keyTable("Most refused", limit.most_refused), keyTable("Heaviest", limit.heaviest)));
}

/** @param {Status} status @param {Point[]} history */
export function limits(status, history) {
  const [matched, idle] = [true, false].map((wanted) => status.limits.filter((limit) => limit.has_matched === wanted));
  const listed = matched.length > MAX_CARDS ? matched.filter((limit) => limit.heaviest.length > 0) : matched;
  /** @param {Limit} limit */
  const why = ({ missing_key, unheard }) =>
    missing_key > 0 ? `${number(missing_key)} requests had no key`
      : unheard > 0 ? `${number(unheard)} requests came through a gateway that does not report how they end`
        : "no request has come its way";
  const rows = idle.map((limit) => plain("tr", plain("td", limit.name), plain(limit.missing_key + limit.unheard > 0 ? "td.warn" : "td.quiet", why(limit))));
  return [
    ...listed.map((limit) => limitCard(limit, history)),
    listed.length < matched.length && plain("p.quiet", `${matched.length - listed.length} quieter limits are in /metrics.`),
    idle.length > 0 && make("div.card", { id: "never-matched" }, plain("h2", "Never matched since this node started"),
      plain("div.scroll", plain("table", rows))),
  ];
}

/** @param {Effect} effect */
const effectWords = ({ kind, to }) => [kind, ...Object.entries(to ?? {}).map(([name, value]) => `${name} ${value}`)].join(" ");

/** @param {Status} status */
export function controls(status) {
  const rows = status.controls.slice(0, 200).map(({ id, limit, key, effect, until }) => plain("tr",
    plain("td", pill(effect.kind === "ban" ? "bad" : "other", effectWords(effect))),
    plain("td", limit),
    plain("td.key", key),
    plain("td", new Date(until).toLocaleString("en-GB")),
    plain("td.actions", button("Lift", { action: "lift", id, subject: `${effectWords(effect)} on ${limit} ${key}` }))));
  return [rows.length > 0 && plain("div.card", plain("h2", "In force by hand"),
    plain("div.scroll", table("table.orders", ["What", "Limit", "Key", "Until", ""], rows)))];
}

/** @param {Status} status */
export function refusals(status) {
  const rows = status.refusals.map((one) => plain("tr",
    plain("td.quiet", clock(one.time)),
    plain("td.wide", one.shadow ? pill("other", "shadow") : pill("bad", `${one.status}`)),
    plain("td.nowrap", one.limit ?? "deny"),
    plain("td.key", [one.key, one.tenant].filter(Boolean).join(", ") || one.ip),
    plain("td.key.wide", [one.method, one.path].join(" "))));
  return [
    plain("h2", "Recent refusals"),
    rows.length > 0
      ? plain("div.scroll", table("table", ["Time", "|wide", "Limit", "Key", "Request|wide"], rows))
      : plain("p.quiet", "Nobody has been refused."),
  ];
}

/** @param {Status} status */
export function audit(status) {
  const rows = status.audit.map((one) => plain("tr",
    plain("td.quiet", clock(one.time)), plain("td", one.audit), plain("td.key", `${one.limit} ${one.key}`), plain("td.quiet", one.reason)));
  return [
    plain("h2", "Actions on this node"),
    rows.length > 0 ? plain("div.scroll", plain("table", rows)) : plain("p.quiet", "None since it started."),
  ];
}

/** @param {Status} status @param {string} description */
export const policy = (status, description) =>
  [plain("h2", "The policy in force"), plain("p.quiet", status.policy.file), plain("pre", description)];

/** @param {Explanation} answer */
export function explanation({ allowed, settled, ignored, limits }) {
  const rows = limits.map(({ name, applies, refuses, reason, key }) => plain("tr", plain("td",
    plain("div.row.spread", plain(refuses ? "b.bad" : applies ? "b" : "span.quiet", name), key && plain("span", left(key))),
    plain("div.quiet", reason),
    key && plain("div", keyButtons(key)))));
  return [
    plain("p", allowed ? pill("good", "would be allowed") : pill("bad", "would be refused"), " ", settled),
    ...ignored.map((note) => plain("p.warn", note)),
    !settled && plain("div.scroll", plain("table", rows)),
  ];
}
