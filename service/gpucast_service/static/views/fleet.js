// The form of a fleet plan. A field's name is its place in the plan.

import { Problem, call } from "../api.js";
import { base64OfFile, packed, textOfFile } from "../kept.js";
import { nested } from "../values.js";
import { PRICES, fieldsOf, latencyFields, modelField, numberField as number } from "./fields.js";
import { fleetResult } from "./fleet-result.js";

const STEADY_EXAMPLE = { "traffic.rate_rps": "20", "traffic.input_tokens": "1000", "traffic.output_tokens": "200" };
const STEADY = [
  number("traffic.rate_rps", "Requests a second", "They arrive at random."),
  number("traffic.input_tokens", "Input tokens", "The mean prompt."),
  number("traffic.output_tokens", "Output tokens", "The mean output."),
  number("traffic.length_cv", "Spread of lengths", "Their deviation over their mean.", { more: true }),
];
const TRACE = [
  {
    name: "trace",
    kind: "file",
    width: "wide",
    errors: ["traffic", "body"],
    description: "CSV or JSON Lines, gzipped or not, with each request's time, input length and output length.",
  },
  number("traffic.rate_rps", "Resize to requests a second", "The bursts keep their shape.", { more: true }),
  number("traffic.hold_out", "Share held out", "Size on the first part, and replay this last share too.", { more: true }),
  { name: "traffic.time_unit", label: "Unit of its times", enum: ["s", "ms", "us", "ns", "min", "h", "d"], description: "If they are numbers.", more: true },
  { name: "traffic.date_order", label: "Order of its dates", enum: ["ymd", "dmy", "mdy"], description: "For dates like 03/04/26.", more: true },
  { name: "traffic.lengths", label: "Lengths in a row of many", enum: ["each", "total"], description: "If a row counts several requests.", more: true },
  ...["time", "input_tokens", "output_tokens"].map((name) =>
    ({ name: `traffic.columns.${name}`, label: `Column of ${name.replace("_", " ")}`, description: "If its heading is not recognised.", more: true })),
];
const SLO = [
  ...latencyFields(""),
  number("slo.attainment", "Share that meets both", "Of the requests, as 0.95 or 95%."),
];
const AVAILABLE = { name: "available", label: "Most GPUs to be had", kind: "by-gpu", placeholder: "like h100-sxm=8", more: true };

const SOURCE = {
  name: "source", label: "Traffic", required: true, switches: true,
  enum: [["steady", "a steady rate"], ["trace", "a trace"], ["file", "in a plan file"]],
};
const PLAN_FILE = { name: "file", label: "Plan file", kind: "file", width: "wide", errors: ["body"], description: "One that this page saved." };
const SERVING = [
  "dtype", "kv_dtype", "backend", "tp", "pp", "dp", "ep", "router", "prefix_cache_hit_rate", "speculative_tokens",
  "acceptance_rate", "max_batched_tokens", "gpu_memory_utilization", "balanced_experts",
];

const only = (names, fields) => fields.filter((field) => names.includes(field.name));

async function planOf({ source, trace, file, ...typed }) {
  if (source === "trace") typed["traffic.trace_base64"] = await base64OfFile(await packed(trace), "trace");
  if (source !== "file") return nested(typed);
  const text = await textOfFile(file, "file");
  try {
    return JSON.parse(text);
  } catch {
    throw new Problem("file", "That is not JSON. Plan a YAML file with the gpucast command.");
  }
}

export const fleet = {
  tab: "Fleet",
  title: "Plan a fleet",
  intro: "The cheapest mix of GPUs that holds your latency targets, checked by replaying the traffic.",
  action: "Plan the fleet",
  waiting: "Solving and replaying…",
  defaults: { source: "steady" },
  example: {
    model: "meta-llama/Llama-3.1-8B",
    ...STEADY_EXAMPLE,
    "slo.ttft_ms": "1000",
    "slo.tpot_ms": "50",
    "slo.attainment": "0.95",
    prices: "h100-sxm=2.99, l40s=0.99",
  },
  withoutPrices: ({ source }) => source === "file",
  startOf: (source) => ({ ...fleet.example, ...(source === "trace" && { "traffic.rate_rps": "" }) }),
  fields: ({ source }, { ops, plan, models }) => (source === "file" ? [SOURCE, PLAN_FILE] : [
    modelField(models),
    SOURCE,
    ...(source === "trace" ? TRACE : STEADY),
    ...SLO,
    { ...PRICES, description: "These GPUs are the candidates. Leave it empty for the server's price table." },
    AVAILABLE,
    ...only(["objective", "confidence", "power_budget_w", "budget_usd_per_month", "spares"], fieldsOf(plan)),
    { name: "serving.prefill", label: "Separate prefill pool", type: "boolean", description: "Read prompts on GPUs of their own.", more: true },
    ...only(SERVING, fieldsOf(ops.get("llm_inference")))
      .map((field) => ({ ...field, name: `serving.${field.name}`, default: /^[tpde]p$/.test(field.name) ? "sized for you" : field.default })),
  ]),
  async answer(_, signal, typed) {
    const plan = await planOf(typed);
    return fleetResult(await call("v1/plan/fleet", plan, signal), plan, typed.source !== "file");
  },
};
