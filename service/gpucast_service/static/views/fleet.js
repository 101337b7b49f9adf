// The form of a fleet plan. A field's name is its place in the plan.

import { call } from "../api.js";
import { base64OfFile, packed } from "../kept.js";
import { PRICES, fieldsOf, modelField } from "./fields.js";
import { fleetResult } from "./fleet-result.js";

const number = (name, label, description, more) => ({ name, label, description, type: "number", ...more });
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
];
const SLO = [
  number("slo.ttft_ms", "First token, ms", "The longest time to the first token."),
  number("slo.tpot_ms", "Per token, ms", "The longest mean time for each later token."),
  number("slo.attainment", "Share that meets both", "Of the requests, as 0.95 or 95%."),
];
const AVAILABLE = { name: "available", label: "Most GPUs to be had", kind: "by-gpu", placeholder: "like h100-sxm=8", more: true };

const only = (names, fields) => fields.filter((field) => names.includes(field.name));

function planOf(typed) {
  const plan = {};
  for (const [place, value] of Object.entries(typed)) {
    const [section, key] = place.split(".");
    plan[section] = key ? { ...plan[section], [key]: value } : value;
  }
  return plan;
}

export const fleet = {
  tab: "Fleet",
  title: "Plan a fleet",
  intro: "The cheapest mix of GPUs that holds your latency targets, checked by replaying the traffic.",
  action: "Plan the fleet",
  waiting: "Solving and replaying. A long trace can take a minute…",
  defaults: { source: "steady" },
  example: {
    model: "meta-llama/Llama-3.1-8B",
    ...STEADY_EXAMPLE,
    "slo.ttft_ms": "1000",
    "slo.tpot_ms": "50",
    "slo.attainment": "0.95",
    prices: "h100-sxm=2.99, l40s=0.99",
  },
  switched: (values) => ({
    ...Object.fromEntries(Object.entries(values).filter(([name]) => name !== "trace" && !name.startsWith("traffic."))),
    ...(values.source === "steady" && STEADY_EXAMPLE),
  }),
  fields: ({ source }, { ops, plan, models }) => [
    modelField(models),
    { name: "source", label: "Traffic", enum: [["steady", "a steady rate"], ["trace", "a trace"]], required: true, switches: true },
    ...(source === "trace" ? TRACE : STEADY),
    ...SLO,
    { ...PRICES, description: "These GPUs are the candidates. Leave it empty for the server's price table." },
    AVAILABLE,
    ...only(["objective", "confidence", "power_budget_w"], fieldsOf(plan)),
    ...only(["dtype", "kv_dtype", "backend", "tp", "prefix_cache_hit_rate"], fieldsOf(ops.get("llm_inference")))
      .map((field) => ({ ...field, name: `serving.${field.name}`, default: field.name === "tp" ? "searched" : field.default })),
  ],
  async answer(_, signal, { source, trace, ...typed }) {
    if (source === "trace") typed["traffic.trace_base64"] = await base64OfFile(await packed(trace), "trace");
    const plan = planOf(typed);
    return fleetResult(await call("v1/plan/fleet", plan, signal), plan.slo ?? {});
  },
};
