// The score that applies to one GPU and workload, and then all that the model was stored with.

import { addressWith } from "../address.js";
import { call } from "../api.js";
import { shareBar } from "../charts/bars.js";
import { h } from "../dom.js";
import { orNone, percent, whole, words } from "../format.js";
import { card, headline, table, withCode } from "./pieces.js";

const ALL = "all";
// A mean error of this much fills its bar.
const FULL_BAR = 0.5;
const share = (name) => (row) => orNone(row[name], percent);
const ERRORS = [
  ["Rows", (row) => orNone(row.rows, whole)],
  ["Mean error", (row) => [shareBar(row.mean / FULL_BAR), percent(row.mean)], "text"],
  ["Median", share("median")],
  ["90th percentile", share("p90")],
  ["Within interval", share("coverage")],
];
const BASELINES = [["Plain roofline", share("roofline_mean")], ["Random forest", share("forest_mean")]];

function choices(label, name, options, chosen) {
  const link = ([value, text]) =>
    h("a", { id: `${name}-${value}`, href: addressWith({ [name]: value }), "aria-current": value === chosen && "true" }, text);
  return h("div", { class: "choices", role: "group", "aria-label": label }, options.map(link));
}

function kernels({ kernels: groups, splits }, wanted) {
  const pick = (name, rows) => {
    const values = [...new Set(rows.map((row) => row[name]))];
    const chosen = values.includes(wanted[name]) ? wanted[name] : values[0];
    return [values, chosen, rows.filter((row) => row[name] === chosen)];
  };
  const [splitNames, split, ofSplit] = pick("split", groups);
  const [targets, target, rows] = pick("target", ofSplit);
  const overall = rows.filter((row) => row.dtype === ALL && row.gpu === ALL);
  const op = overall.some((row) => row.op === wanted.op) ? wanted.op : overall[0]?.op;
  const opLink = (row) => h("a", { id: `op-${row.op}`, href: addressWith({ op: row.op }), "aria-current": row.op === op && "true" }, row.op);
  const by = (name, other) => {
    const own = rows.filter((row) => row.op === op && row[name] !== ALL && row[other] === ALL);
    const title = `${op} by ${name === "gpu" ? "GPU" : name}`;
    return own.length > 0 && [h("h3", {}, title), table(title, [[words(name), (row) => row[name], "text"], ...ERRORS, ...BASELINES], own)];
  };
  return card("Kernels",
    choices("What was held out", "split", splits.filter(({ name }) => splitNames.includes(name)).map(({ name, title }) => [name, title]), split),
    choices("What is predicted", "target", targets.map((name) => [name, words(name)]), target),
    h("p", { class: "note" }, splits.find(({ name }) => name === split)?.meaning, " The last two columns are the mean errors of simpler models."),
    table("Kernels", [["Kernel", opLink, "text"], ...ERRORS, ...BASELINES], overall),
    by("gpu", "dtype"),
    by("dtype", "gpu"));
}

function part({ title, meaning, sections, stored }) {
  const rowsTable = (label, rows) => table(label, [["Of", (row) => row.path.join(" · ").replaceAll("_", " ") || ALL, "text"], ...ERRORS], rows);
  const section = ({ title: label, rows }) => {
    const details = rows.filter((row) => row.is_detail);
    return [
      h("h3", {}, label),
      rowsTable(label, rows.filter((row) => !row.is_detail)),
      details.length > 0 && h("details", {}, h("summary", {}, "By source"), rowsTable(`${label}, by source`, details)),
    ];
  };
  return card(title,
    h("p", { class: "note" }, meaning),
    sections.map(section),
    h("details", {}, h("summary", {}, "All that is stored"), h("pre", { tabindex: 0 }, JSON.stringify(stored, null, 1))));
}

const WORK = { llm_inference: "LLM serving", llm_training: "LLM training", pytorch: "PyTorch model", mlir: "MLIR program", fleet: "Fleet plan", job: "Job profile" };
const workWords = (name) => WORK[name] ?? name;

function summaryOf({ gpu, workload, scored_as: scoredAs, figures: [first], notes }) {
  const subject = `${workWords(workload)} on ${gpu}`;
  if (!first) return headline(`${subject} has no score.`, notes);
  const error = `${first.measure.toLowerCase()} is off by ${percent(first.mean, 0)} on average`;
  return headline(scoredAs === workload ? `${subject}: ${error}.` : `${subject} has no score of its own. The nearest is ${workWords(scoredAs)}: ${error}.`,
    first.p90 !== null && `Half are within ${percent(first.median, 0)}, and nine in ten within ${percent(first.p90, 0)}. `,
    `That is against ${first.against}, on ${first.gpu ?? "all GPUs together"}. `,
    withCode(notes.join(" ")));
}

const applying = ({ figures }) => figures.length > 0 && card("The figures that apply", table("The figures that apply", [
  ["Of", (row) => [row.measure, h("small", {}, `on ${row.gpu ?? "all GPUs"}, against ${row.against}`)], "text"], ...ERRORS,
], figures));

function everyScore(scores, values) {
  const chosen = scores.parts.find(({ name }) => name === values.part);
  const options = [["kernels", "Kernels"], ...scores.parts.map(({ name, title }) => [name, title])];
  return h("details", { open: Boolean(values.part || values.split || values.target || values.op) },
    h("summary", {}, `Every score of model ${scores.model_version}`),
    h("div", { class: "scores" },
      h("p", { class: "note" }, scores.note),
      choices("Part of the model", "part", options, chosen?.name ?? "kernels"),
      chosen ? part(chosen) : scores.kernels.length > 0 && kernels(scores, { split: "unseen_shapes", op: "gemm", ...values })));
}

export const accuracy = {
  tab: "Accuracy",
  title: "How wrong is it for my GPU and my workload?",
  intro: "Error is |predicted − measured| / measured, on measurements that the model did not learn from.",
  action: "Show the error",
  waiting: "Loading the scores…",
  defaults: { gpu: "h100-sxm", workload: "llm_inference" },
  carried: ["part", "split", "target", "op"],
  withoutPrices: () => true,
  fields: (_, { gpus, scored }) => [
    { name: "gpu", enum: gpus.map(({ name }) => name).sort(), required: true, switches: true },
    { name: "workload", enum: scored.map((name) => [name, workWords(name)]), required: true, switches: true },
  ],
  async answer(values, signal, typed) {
    const [own, scores] = await Promise.all([`v1/accuracy/applicable?${new URLSearchParams(typed)}`, "v1/accuracy"].map((path) => call(path, undefined, signal)));
    return { summary: summaryOf(own), content: [h("div", { class: "scores" }, applying(own)), everyScore(scores, values)] };
  },
};
