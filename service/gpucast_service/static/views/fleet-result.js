// A fleet plan: its cost, its pools, and what its replay showed.

import { send } from "../api.js";
import { shareBar } from "../charts/bars.js";
import { timeline } from "../charts/timeline.js";
import { h } from "../dom.js";
import { dollars, milliseconds, orNone, percent, plain, watts, whole } from "../format.js";
import { inFormsWords } from "../wording.js";
import { assumptions, basisBadge, card, facts, headline, table, tryLink, warnings } from "./pieces.js";

const noted = (value, note) => [value, h("small", {}, note)];

function tiles({ replay, held_out_replay: heldOut, ...plan }) {
  const worst = heldOut?.slo_attainment <= replay.slo_attainment ? heldOut : replay;
  return facts([
    ["GPUs in all", whole(plan.gpus)],
    ["Cost a month", noted(dollars(plan.usd_per_month), `${dollars(plan.usd_per_hour)} an hour`)],
    ["Meet the targets", noted(percent(plan.slo_attainment), `of ${whole(worst.requests)} ${worst === heldOut ? "held-out" : "replayed"} requests`)],
    ["Power at the wall", noted(watts(replay.power_w.mean), `peak ${watts(replay.power_w.peak)}, provisioned ${watts(plan.provisioned_w)}`)],
    ["Carbon an hour", noted(`${plain(plan.carbon_kg_per_hour)} kg`, "with making the GPUs")],
  ], "tiles");
}

const pools = (plan) => table("Pools", [
  ["GPU", (pool) => [pool.gpu, h("small", {}, basisBadge(pool.basis), pool.phase !== "both" && ` ${pool.phase}`, plan.models && ` ${pool.model}`)], "text"],
  ["Replicas", (pool) => (pool.spares ? noted(whole(pool.replicas), `with ${pool.spares} spare`) : whole(pool.replicas))],
  ["GPUs each", (pool) => noted(pool.gpus_per_replica, [...["tp", "pp", "dp"].filter((way) => pool[way] > 1).map((way) => `${way} ${pool[way]}`), pool.dtype].join(", "))],
  ["Cost an hour", (pool) => noted(dollars(pool.usd_per_hour), `${dollars(pool.price.usd_per_gpu_hour)} a GPU`)],
  ["Traffic", (pool) => [shareBar(pool.traffic_share), percent(pool.traffic_share)], "text"],
], plan.pools);

const commands = (plan) => plan.pools.filter((pool) => pool.command).map((pool) =>
  [h("h3", {}, `Launch each ${pool.phase === "both" ? "" : `${pool.phase} `}replica on ${pool.gpu}`), h("code", { class: "quoted" }, pool.command)]);

function savings({ alternatives }, canTry) {
  const inForm = (serving) => Object.fromEntries(Object.entries(serving).map(([name, value]) => [`serving.${name}`, value]));
  return alternatives.length > 0 && card("Not tried, and would save", h("ul", {}, alternatives.map((one) =>
    h("li", {}, `About ${percent(one.saving, 0)}, on ${whole(one.gpus)} GPU${one.gpus === 1 ? "" : "s"}: ${one.change}. `, canTry && ["Try ", tryLink(inForm(one.serving))]))));
}

const fetched = (path, asked) => async (signal) => (await send(path, asked, signal)).blob();

function replays({ replay, held_out_replay: heldOut }) {
  const rows = [["As sized", replay], ["Held out", heldOut]].filter(([, one]) => one);
  const percentiles = (name, label) =>
    ["p50", "p95", "p99"].map((rank) => [`${label} ${rank}`, ([, one]) => orNone(one[name][rank], milliseconds)]);
  return table("Replay", [
    ["Traffic", ([name]) => name, "text"],
    ["Meet the targets", ([, one]) => percent(one.slo_attainment)],
    ["If slower by the headroom", ([, one]) => orNone(one.slo_attainment_with_headroom, percent)],
    ["Refused", ([, one]) => whole(one.refused)],
    ...percentiles("ttft_ms", "First token"),
    ...percentiles("tpot_ms", "Per token"),
  ], rows);
}

const routing = (plan) => h("details", {}, h("summary", {}, "Routing"), table("Routing", [
  ["Pool", (route) => `${route.pool}: ${route.gpu}`, "text"],
  ["Input tokens up to", (route) => whole(route.max_input_tokens)],
  ["Output tokens up to", (route) => whole(route.max_output_tokens)],
  ["Share of those", (route) => percent(route.share_of_bucket)],
], plan.routing));

/** `asked` is the plan's file. Its trace is inside it, so it can be handed on. */
export function fleetResult(plan, asked, isFromForm) {
  // Those that quote a plan file's keys have links in their place.
  const [first, ...rest] = plan.headline.filter((text) => !text.includes("`")).map((text) => inFormsWords(text));
  if (!plan.replay) return { summary: headline(first, rest.join(" ")) };
  const slo = plan.target ?? {};
  const plot = (title, name, format, target) => card(title, timeline(title, plan.timeline, name, format, target));
  return {
    summary: headline(first, rest.join(" ")),
    downloads: [
      ["Report", "plan.html", fetched("v1/plan/fleet/report", asked)],
      ["Plan file", "plan.json", () => new Blob([JSON.stringify({ version: 1, ...asked }, null, 2)])],
      ["Deployment", "deployment.zip", fetched("v1/plan/fleet/export", asked)],
    ],
    content: [
      tiles(plan),
      warnings(plan.warnings.filter((text) => text !== plan.slo_miss)),
      card("The pools", pools(plan), commands(plan), plan.pools.length > 1 && routing(plan)),
      savings(plan, isFromForm),
      h("div", { class: "plots" },
        plot("First token, 95th percentile", "ttft_p95_ms", milliseconds, slo.ttft_ms),
        plot("Per token, 95th percentile", "tpot_p95_ms", milliseconds, slo.tpot_ms),
        plot("Power at the wall", "power_w", watts),
        plot("GPUs busy", "utilisation", (share) => percent(share, 0))),
      card("Replay", replays(plan), assumptions(plan.assumptions)),
    ],
  };
}
