// Load for /v1/check at a fixed rate, whatever the server does. It spends the users' quota, so point it at a server
// that is there to be tested.
//
//   k6 run -e URL=http://127.0.0.1:8080 -e RATE=2000 -e USERS=10000 -e DURATION=30s bench/scripts/check.js
import http from "k6/http";
import { Rate } from "k6/metrics";

const refused = new Rate("refused");
http.setResponseCallback(http.expectedStatuses(200, 429));

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: {
    steady: {
      executor: "constant-arrival-rate",
      rate: Number(__ENV.RATE ?? 2000),
      duration: __ENV.DURATION ?? "30s",
      preAllocatedVUs: 64,
    },
  },
  thresholds: { http_req_failed: ["rate==0"] },
  summaryTrendStats: ["med", "p(99)", "p(99.9)", "max"],
};

/** @returns {void} */
export default function () {
  const user = `user-${Math.floor(Math.random() * Number(__ENV.USERS ?? 10000))}`;
  const headers = { "Content-Type": "application/json", "X-Tidegate-Token": __ENV.TIDEGATE_TOKEN ?? "" };
  const url = `${__ENV.URL ?? "http://127.0.0.1:8080"}/v1/check`;
  refused.add(http.post(url, JSON.stringify({ attributes: { user } }), { headers }).status === 429);
}
