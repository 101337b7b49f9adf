// All that one GPU's answer says.

import { addressOf, addressWith } from "../address.js";
import { breakdown, shareBar } from "../charts/bars.js";
import { roofline } from "../charts/roofline.js";
import { h } from "../dom.js";
import { boardWatts, bytes, compact, dollars, joules, milliseconds, orNone, percent, plain, range, whole, words } from "../format.js";
import { inFormsWords } from "../wording.js";
import { assumptions, basisBadge, card, facts, table, tryLink, warnings } from "./pieces.js";

export const memoryParts = (answer) => answer.memory_breakdown ?? { tensors: answer.memory_bytes.value };

const within = (one, format) => one && `${format(one.value)} (${range(one, format)})`;

function changesThatHelp({ answer: { overflow }, gpu, obstacle }, asked) {
  const changes = overflow?.changes ?? (overflow?.change ? [overflow.change] : []);
  const fixed = asked.op.startsWith("llm_") && ["tp", "replicas", "gpus"].filter((name) => asked[name]);
  const links = [
    obstacle && fixed.length > 0 &&
      h("a", { href: addressWith({ ...Object.fromEntries(fixed.map((name) => [name, ""])), gpu }) }, "sizing it for you"),
    ...changes.map((change) => tryLink(change, { gpu })),
  ].filter(Boolean);
  return links.length > 0 && h("p", { class: "changes" }, "Try ", links);
}

/** An engine may use only part of a GPU, so what does not fit can be smaller than the GPU. */
export function shortfall({ answer: { fits, overflow, memory_bytes: memory }, capacity_bytes: capacity }) {
  if (fits || overflow?.part === "context") return null;
  const short = overflow?.short_bytes || (memory.value > capacity ? memory.value : memory.high) - capacity;
  return short > 0 ? `${memory.value > capacity || overflow?.short_bytes ? "" : "up to "}${bytes(short)} short` : "short of room";
}

const percentiles = (times) => times && Object.values(times).map((time) => milliseconds(time)).join(", ");

function factsOf({ answer, price, obstacle, speed_of_light_share: share }) {
  const { budget, compiled } = answer;
  return facts([
    ["Format and library", [answer.dtype, answer.backend ?? answer.framework].filter(Boolean).join(", ")],
    ["Price of a GPU-hour", !obstacle && (price ? [dollars(price.usd_per_gpu_hour), h("small", {}, [price.source, price.date].filter(Boolean).join(", "))] : "not known")],
    ["First token p50, p95, p99", percentiles(answer.percentiles?.ttft_ms)],
    ["Per token p50, p95, p99", percentiles(answer.percentiles?.tpot_ms)],
    ["Requests that fit at once", answer.max_concurrency !== undefined && whole(answer.max_concurrency)],
    ["Power of a GPU", within(answer.power_w, boardWatts)],
    ["Energy for a token", within(answer.joules_per_token, joules)],
    ["Tokens a second", within(answer.tokens_per_s, compact)],
    ["Its GPU-hours", within(budget?.gpu_hours, compact)],
    ["Registers for a thread", within(compiled?.registers_per_thread, plain)],
    ["Speed of light", [milliseconds(answer.speed_of_light_ms), h("small", {}, `it reaches ${percent(share, 0)}, bound by ${answer.bound}`)]],
    ["Model version", answer.model_version],
  ]);
}

export const nameOf = ({ gpu, setup }) => (setup ? `${whole(setup.gpus)} × ${gpu}` : gpu);

export function gpuDetail(entry, others, onPick, asked) {
  const { answer } = entry;
  const times = answer.time_breakdown_ms ?? answer.time_breakdown;
  return [
    h("h2", {}, nameOf(entry), " ", h("small", {}, inFormsWords(entry.setup?.words ?? ""))),
    h("p", { class: "bases" }, ["runtime", "power", "memory"].map((target) => h("span", {}, words(target), basisBadge(answer.basis[target])))),
    warnings([...answer.warnings, ...(answer.compiled?.warnings ?? [])]),
    changesThatHelp(entry, asked),
    h("div", { class: "panels" },
      h("div", {},
        factsOf(entry),
        h("a", { href: addressOf("accuracy", { gpu: entry.gpu, workload: answer.op }) }, "How wrong can this be?"),
        assumptions(answer.assumptions)),
      h("div", {},
        h("h3", {}, "Memory", h("small", {}, shortfall(entry) ?? `${within(answer.memory_bytes, bytes)} of ${bytes(entry.capacity_bytes)}`)),
        breakdown(memoryParts(answer), entry.capacity_bytes, bytes),
        times && h("h3", {}, "Time", h("small", {}, within(answer.runtime_ms, milliseconds))),
        times && breakdown(times, 0, milliseconds)),
      entry.roofline && h("div", {}, h("h3", {}, "Roofline"), roofline(entry, others, onPick))),
  ];
}

const withoutDialect = (op) => op.replace(/^\w+\./, "");

export function opsCard({ gpu, answer }) {
  return card(`Kernels of ${answer.entry} on ${gpu}`, table("Kernels", [
    ["Op", (op) => [op.op, h("small", {}, op.shape), op.fused.length > 0 && h("small", { class: "prose" }, `with ${op.fused.map(withoutDialect).join(", ")}`)], "text"],
    ["Line", (op) => orNone(op.line, String)],
    ["Runs", (op) => whole(op.count)],
    ["Time", (op) => milliseconds(op.runtime_ms)],
    ["Share", (op) => [shareBar(op.share), percent(op.share)], "text"],
    ["FLOPs", (op) => compact(op.flops).replace("B", "G")],
    ["Bytes", (op) => bytes(op.bytes)],
    ["Bound", (op) => op.bound, "text"],
  ], answer.ops));
}
