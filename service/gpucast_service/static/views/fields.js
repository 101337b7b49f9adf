// Fields that views share, and those that come from the OpenAPI document.

import { compact } from "../format.js";

const LABELS = {
  tp: "Tensor parallel (tp)", pp: "Pipeline parallel (pp)", ep: "Expert parallel (ep)", cp: "Context parallel (cp)",
  dp: "Data parallel (dp)", zero: "ZeRO stage", dtype: "Precision", kv_dtype: "Cache precision", prefill: "Prefill pool",
  concurrency: "Users at once", rate_rps: "Requests a second", length_cv: "Spread of lengths", dims: "Dimensions",
  budget_usd_per_month: "Budget, $ a month", spares: "Spare replicas",
  seq_len: "Sequence length", q_len: "Query length", kv_len: "KV length", backend: "Library", train_tokens: "Tokens to train on",
  lora_rank: "LoRA rank", lora_targets: "LoRA targets", lora_dropout: "LoRA dropout",
};

/** Those of a schema. The required ones and `main` are in sight, and the rest are under "More settings". */
export function fieldsOf(schema, main = [], without = []) {
  const required = schema.required ?? [];
  return [...new Set([...required, ...main, ...Object.keys(schema.properties)])]
    .filter((name) => schema.properties[name] && !["op", "gpu", ...without].includes(name))
    .map((name) => ({
      ...schema.properties[name],
      name,
      label: LABELS[name],
      required: required.includes(name),
      more: !required.includes(name) && !main.includes(name),
    }));
}

export const modelField = (models) => ({
  name: "model",
  type: ["string", "object"],
  required: true,
  width: "wide",
  description: "A built-in Hugging Face id. For another model, paste what is in its config.json.",
  suggestions: models.map(({ id, parameters, dtype }) => [id, `${compact(parameters)} parameters, ${dtype}`]),
});

export const numberField = (name, label, description, more) => ({ name, label, description, type: "number", ...more });

export const latencyFields = (meaning) => [
  numberField("slo.ttft_ms", "First token (TTFT), ms", `The longest time to the first token. ${meaning}`, { placeholder: "no limit" }),
  numberField("slo.tpot_ms", "Per token (TPOT), ms", `The longest time for each later token. ${meaning}`, { placeholder: "no limit" }),
];

export const PRICES = {
  name: "prices",
  errors: ["usd_per_gpu_hour"],
  label: "Your prices, $ per GPU-hour",
  width: "wide",
  placeholder: "like h100-sxm=2.99, l40s=0.99",
  description: "They replace the server's price table.",
};
