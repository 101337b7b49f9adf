// The views that put one workload on many GPUs: their forms, and what they ask the service.

import { call } from "../api.js";
import { base64OfFile } from "../kept.js";
import { comparison } from "./comparison.js";
import { KERNELS, PROGRAM } from "./examples.js";
import { PRICES, fieldsOf, modelField } from "./fields.js";
import { KERNEL_COLUMNS, SERVING_COLUMNS, TRAINING_COLUMNS } from "./measures.js";

const CANDIDATES = {
  name: "candidates",
  label: "GPUs to compare",
  kind: "names",
  width: "wide",
  placeholder: "all",
  description: "Names with commas between them, MIG slices too. Leave it empty for every whole GPU.",
};
const COMMON = { action: "Compare GPUs", waiting: "Predicting…", carried: ["by", "gpu"] };

async function compare(columns, values, signal, { candidates, prices, ...workload }) {
  const lead = columns.find((column) => column.by && column.by === values.by) ?? columns.find((column) => column.first);
  const entries = await call("v1/compare", { workload, candidates, prices, by: lead.by }, signal);
  return comparison(entries, columns, lead, values.gpu);
}

const llm = (op, main, columns) => ({
  ...COMMON,
  fields: (_, { ops, models }) =>
    [modelField(models), ...fieldsOf(ops.get(op), main, ["model", "usd_per_gpu_hour"]), CANDIDATES, PRICES],
  answer: (values, signal, typed) => compare(columns, values, signal, { op, ...typed }),
});

export const serving = {
  ...llm("llm_inference", ["concurrency", "tp", "dtype", "backend"], SERVING_COLUMNS),
  tab: "Serving",
  title: "Serve a language model",
  intro: "Where it fits, how fast it answers, and what a million tokens cost.",
  example: { model: "meta-llama/Llama-3.1-8B", input_tokens: "1000", output_tokens: "200", concurrency: "32" },
};

export const training = {
  ...llm("llm_training", ["global_batch", "tp", "pp", "zero", "recompute", "dtype", "lora_rank", "train_tokens"], TRAINING_COLUMNS),
  tab: "Training",
  title: "Train a language model",
  intro: "How long a step takes, whether it fits, and what the whole run costs.",
  example: { model: "Qwen/Qwen3-8B", gpus: "64", seq_len: "4096", global_batch: "512", zero: "3", train_tokens: "1e11" },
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
  switched: ({ op, candidates, prices }) => ({ op, ...KERNELS[op], candidates, prices }),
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
  switched: kernel.switched,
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
  example: { candidates: "h100-sxm, h200-sxm, b200-sxm, a100-sxm-80gb, l40s, l4", text: PROGRAM },
  switched: ({ text, file, ...others }) => others,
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
