// Signs in, keeps the page in step with the server, and sends the operator's orders.

import { find, plain, update } from "./dom.js";
import * as views from "./views.js";

const POINTS = 300;

/** @type {Record<string, string>} */
const QUESTIONS = {
  reset: "Forget what this key has used?",
  override: "Give this key other numbers?",
  ban: "Refuse this key?",
  unban: "End this key's ban?",
  shadow: "Let this limit count, and refuse nobody?",
  lift: "End this now?",
};

/** @type {views.Point[]} */
let points = [];
let known = { version: "", description: "" };
/** The attributes in the explanation that is shown. A key on no list is known to the server only by these. */
let explained = {};

/** @param {string} selector */
const part = (selector) => find(selector, HTMLElement);
/** @param {HTMLFormElement} form @param {string} name */
const field = (form, name) => String(new FormData(form).get(name) ?? "").trim();
/** @param {unknown} error */
const words = (error) => (error instanceof Error ? error.message : String(error));

/** @param {string} route @param {object} [body] */
async function call(route, body) {
  const response = await fetch(`api/${route}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.getItem("token")}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(10_000),
  });
  if (response.status === 401) sessionStorage.removeItem("token");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.message);
  return answer;
}

async function refresh() {
  const after = points.at(-1)?.second ?? 0;
  /** @type {views.Status} */
  let status = await call(`status?after=${after}`);
  if (after > 0 && status.policy.version !== known.version) status = await call("status");
  if (status.policy.description !== null) {
    known = { version: status.policy.version, description: status.policy.description };
    points = [];
  }
  points = [...points, ...status.history.filter((point) => point.second > (points.at(-1)?.second ?? 0))].slice(-POINTS);
  update(part("#health"), views.health(status));
  update(part("#alerts"), views.alerts(status));
  update(part("#overview"), views.overview(status, points));
  update(part("#controls"), views.controls(status));
  update(part("#limits"), views.limits(status, points));
  update(part("#refusals"), views.refusals(status));
  update(part("#policy"), views.policy(status, known.description));
  update(part("#audit"), views.audit(status));
}

async function keepUp() {
  // The token leaves the address bar, and so the browser's history and any screenshot.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
  try {
    if (sessionStorage.getItem("token") && !document.hidden) await refresh();
  } catch {
    // A server that has restarted counts its seconds afresh.
    points = [];
    update(part("#health"), [plain("span.pill.bad", sessionStorage.getItem("token") ? "● no answer" : "● wrong token")]);
  }
  part("main").hidden = !sessionStorage.getItem("token");
  part("#sign-in").hidden = !part("main").hidden;
  setTimeout(keepUp, 1000);
}

/** @param {string} selector @param {(form: HTMLFormElement) => Promise<void> | void} submit */
function onSubmit(selector, submit) {
  const form = find(selector, HTMLFormElement);
  form.onsubmit = (event) => {
    event.preventDefault();
    void submit(form);
  };
}

/** @param {string} gets */
function numbers(gets) {
  if (gets === "unlimited") return { unlimited: true };
  return /^\d+$/.test(gets) ? { concurrency: gets } : { rate: gets };
}

/** Rows move as traffic does, so every order is shown again before it is sent. @param {HTMLElement} button */
function confirmOrder(button) {
  const { action = "", order = "{}" } = button.dataset;
  const [dialog, { subject, ...named }] = [find("dialog", HTMLDialogElement), JSON.parse(order)];
  const target = button.closest("#explanation") ? { limit: named.limit, attributes: explained } : named;
  const lasts = ["ban", "override", "shadow"].includes(action);
  find("#confirm", HTMLFormElement).reset();
  part("#question").textContent = QUESTIONS[action];
  part("#subject").textContent = subject;
  part("#failure").textContent = "";
  part("#gets").hidden = action !== "override";
  part("#lasts").hidden = !lasts;
  onSubmit("#confirm", async (form) => {
    try {
      await call(action, {
        ...target,
        for: lasts ? field(form, "lasts") : undefined,
        to: action === "override" ? numbers(field(form, "gets")) : undefined,
        reason: field(form, "reason") || undefined,
      });
      dialog.close();
      await refresh();
    } catch (error) {
      part("#failure").textContent = words(error);
    }
  });
  dialog.showModal();
}

onSubmit("#sign-in", (form) => {
  sessionStorage.setItem("token", field(form, "token"));
  form.reset();
});

onSubmit("#explain", async (form) => {
  try {
    const lines = field(form, "attributes").split("\n").filter((line) => line.trim());
    const attributes = Object.fromEntries(lines.map((line) => {
      const [, name, value] = /^\s*([^=]+?)\s*=\s*(.*?)\s*$/.exec(line) ?? [];
      if (!name) throw new Error("Write each attribute as name=value.");
      return [name, value];
    }));
    /** @type {views.Explanation} */
    const answer = await call("explain", { attributes, cost: Number(field(form, "cost")) });
    update(part("#explanation"), views.explanation(answer));
    explained = attributes;
  } catch (error) {
    update(part("#explanation"), [plain("p.bad", words(error))]);
  }
});

document.addEventListener("click", ({ target }) => {
  if (target instanceof HTMLElement && target.dataset.action) confirmOrder(target);
});
part("#cancel").onclick = () => find("dialog", HTMLDialogElement).close();
void keepUp();
