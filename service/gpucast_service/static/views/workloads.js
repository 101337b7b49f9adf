// The views that put one workload on many GPUs: their forms, and what they ask the service.

import { Problem, call } from "../api.js";
import { base64OfFile } from "../kept.js";
import { nested } from "../values.js";
import { comparison } from "./comparison.js";
import { KERNELS, PROGRAM } from "./examples.js";
import { PRICES, fieldsOf, latencyFields, modelField, numberField } from "./fields.js";
import { KERNEL_COLUMNS, SERVING_COLUMNS, TRAINING_COLUMNS } from "./measures.js";

const CANDIDATES = {
  name: "candidates",
  label: "GPUs to compare",
  kind: "names",
  width: "wide",
  placeholder: "all",
  description: "Names with commas between them, MIG slices too. Write all for every whole GPU.",
};
const COMMON = { action: "Compare GPUs", waiting: "Predicting…", carried: ["by", "gpu"] };

const USUAL_GPUS = "h100-sxm, h200-sxm, b200-sxm, a100-sxm-80gb, l40s, l4";

async function compare(columns, values, signal, typed) {
  const { candidates, prices, slo, ...workload } = nested(typed);
  const lead = columns.find((column) => column.by && column.by === values.by) ?? columns.find((column) => column.first);
  const entries = await call("v1/compare", { workload, candidates, prices, slo, by: lead.by }, signal);
  return comparison(entries, columns, lead, values.gpu, { ...workload, slo });
}

/** An LLM's own fields. Those in `sized` are chosen for each GPU if they are left empty, unless `fixing`. */
const llmFields = (schema, main, sized, fixing, without = []) =>
  fieldsOf({ ...schema, required: schema.required.filter((name) => !sized.includes(name)) }, main, ["model", "usd_per_gpu_hour", ...without])
    .map((field) => (sized.includes(field.name) ? { ...field, default: "sized for you", description: `${field.description} ${fixing}` } : field))
    .sort((one, other) => one.more - other.more || (one.more && sized.includes(other.name) - sized.includes(one.name)));
const SIZING = { ...COMMON, action: "Size it", waiting: "Sizing it on each GPU…" };

export const serving = {
  ...SIZING,
  tab: "Serving",
  title: "Serve a language model",
  intro: "Which GPU, how many, and what it costs to carry your whole load.",
  defaults: { load: "users" },
  example: { model: "meta-llama/Llama-3.1-70B", input_tokens: "1000", output_tokens: "200", concurrency: "32", candidates: USUAL_GPUS },
  startOf: (load) => (load === "rate" ? { rate_rps: "5" } : { concurrency: "32" }),
  fields({ load }, { ops, models }) {
    const [own, others] = load === "rate" ? ["rate_rps", "concurrency"] : ["concurrency", "rate_rps"];
    const [input, output, amount, ...rest] =
      llmFields(ops.get("llm_inference"), [own, "dtype", "backend", "tp"], ["tp", "pp", "dp", "ep", "replicas"],
        "With a tp, nothing is sized.", [others]);
    return [
      modelField(models),
      input,
      output,
      { name: "load", enum: [["users", "users at once"], ["rate", "a rate"]], required: true, switches: true },
      amount,
      ...latencyFields(load === "rate" ? "95% of requests must meet it." : "The mean must meet it."),
      ...rest,
      CANDIDATES,
      PRICES,
    ];
  },
  answer(values, signal, { load, ...typed }) {
    if (load === "rate" && !typed.rate_rps) throw new Problem("rate_rps", "Give the requests a second.");
    return compare(SERVING_COLUMNS, values, signal, { op: "llm_inference", ...typed });
  },
};

export const training = {
  ...SIZING,
  tab: "Training",
  title: "Train a language model",
  intro: "Which GPU, how many, and the whole run's days and dollars.",
  example: {
    model: "Qwen/Qwen3-8B", seq_len: "4096", global_batch: "512", train_tokens: "100B", "slo.deadline_days": "7", candidates: USUAL_GPUS,
  },
  fields: (_, { ops, models }) => [
    modelField(models),
    numberField("slo.deadline_days", "Deadline, days", "The longest that the whole run may take.", { placeholder: "none" }),
    ...llmFields(ops.get("llm_training"), ["train_tokens", "global_batch", "gpus", "dtype", "lora_rank", "framework", "tp"],
      ["gpus", "tp", "pp", "cp", "ep", "zero", "recompute", "micro_batch"], "With the GPUs and any of their layout, nothing is sized."),
    CANDIDATES,
    PRICES,
  ],
  answer: (values, signal, typed) => compare(TRAINING_COLUMNS, values, signal, { op: "llm_training", ...typed }),
};

/** A choice between the ops in `names`, and then the chosen one's fields. */
function fieldsOfOneOf(names, label, op, ops) {
  const schema = ops.get(op) ?? ops.get(names[0]);
  const kind = { name: "op", label, enum: names, required: true, switches: true, description: schema.description };
  return [kind, ...fieldsOf(schema, [...Object.keys(KERNELS[op] ?? {}), "dtype"], ["usd_per_gpu_hour"]), CANDIDATES, PRICES];
}

export const kernel = {
  ...COMMON,
  tab: "Kernel",
  title: "Run one kernel",
  intro: "Device time with data from DRAM, and power while it runs back to back.",
  defaults: { op: "gemm" },
  example: KERNELS.gemm,
  startOf: (op) => KERNELS[op],
  fields: ({ op }, { ops, workloads }) =>
    fieldsOfOneOf([...ops.keys()].filter((name) => !workloads.includes(name)), "Kernel", op, ops),
  answer: (values, signal, typed) => compare(KERNEL_COLUMNS, values, signal, typed),
};

const WITH_A_TAB = ["llm_inference", "llm_training", "mlir"];

export const other = {
  ...COMMON,
  tab: "Other",
  title: "Run another workload",
  intro: "Every kind of workload that the server knows, and that has no tab of its own.",
  defaults: { op: "job" },
  fields: ({ op }, { ops, workloads }) =>
    fieldsOfOneOf(workloads.filter((name) => !WITH_A_TAB.includes(name)), "Workload", op, ops),
  answer(values, signal, typed) {
    const { op, candidates, prices, ...own } = typed;
    return Object.keys(own).length ? compare(KERNEL_COLUMNS, values, signal, typed) : { summary: "Fill in the fields." };
  },
};

const SOURCES = {
  text: { name: "text", label: "MLIR", kind: "code", width: "full", errors: ["body"], description: "Ctrl+Enter sends it." },
  file: { name: "file", kind: "file", width: "wide", errors: ["bytecode", "text", "body"], description: "MLIR as text or bytecode." },
};

export const mlir = {
  ...COMMON,
  tab: "MLIR",
  title: "Cost an MLIR program",
  intro: "StableHLO, linalg, TOSA or loop nests, fused into kernels without compiling or running it.",
  defaults: { source: "text" },
  example: { candidates: USUAL_GPUS, text: PROGRAM },
  startOf: () => ({ text: PROGRAM }),
  fields: ({ source }, { ops }) => [
    { name: "source", label: "Program", enum: [["text", "pasted"], ["file", "from a file"]], required: true, switches: true },
    ...fieldsOf(ops.get("mlir"), ["entry", "dims", "grid", "fuse_attention", "host_launches"], ["text", "bytecode"]),
    CANDIDATES,
    PRICES,
    source === "file" ? SOURCES.file : SOURCES.text,
  ],
  async answer(values, signal, { source, file, ...typed }) {
    const bytecode = source === "file" ? await base64OfFile(file, "file") : undefined;
    return compare(KERNEL_COLUMNS, values, signal, { op: "mlir", bytecode, ...typed });
  },
};
