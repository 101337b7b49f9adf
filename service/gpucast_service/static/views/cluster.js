// A report on the cluster that someone already has, from the files that they exported.

import { call } from "../api.js";
import { shareBar } from "../charts/bars.js";
import { h } from "../dom.js";
import { dollars, orNone, percent, plain, whole } from "../format.js";
import { base64OfFile, packed } from "../kept.js";
import { PRICES } from "./fields.js";
import { assumptions, card, facts, sentence, table, warnings, withCode } from "./pieces.js";

const FILES = {
  jobs: "sacct's output, Kubernetes' pods, or a table of jobs.",
  nodes: "scontrol's, sinfo's or Kubernetes' nodes.",
  metrics: "Saved metrics of dcgm-exporter.",
};
const WASTE = {
  idle: "Allocated but idle",
  oversized: "Would fit a slice or a cheaper GPU",
  failures: "Lost to failures",
  time_limits: "Lost to time limits",
  interruptions: "Lost to preemption and node failures",
  fragmentation: "Stranded by fragmentation",
  down: "Down",
};
const MOST_ROWS = 200;

const rounded = (value) => (value < 100 ? plain(value) : whole(Math.round(value)));
const time = (seconds) => (seconds < 120 ? `${plain(seconds)} s` : seconds < 7200 ? `${plain(seconds / 60)} min` : `${plain(seconds / 3600)} h`);
const column = (heading, key, format = rounded) => [heading, (row) => orNone(row[key], format)];
const text = (heading, key) => [heading, (row) => row[key], "text"];

function bars(rows, key) {
  const most = rows.reduce((largest, row) => Math.max(largest, row[key] ?? 0), 0);
  return ["Against the most", (row) => shareBar(row[key] / (most || 1)), "text"];
}

const section = (title, columns, rows) =>
  rows.length > 0 && card(title, table(title, columns, rows.slice(0, MOST_ROWS)),
    rows.length > MOST_ROWS && h("p", { class: "note" }, `The first ${MOST_ROWS} of ${whole(rows.length)}.`));

const use = (noun, rows) => section(`By ${noun}`, [
  text("Name", "name"), column("Jobs", "jobs"), column("GPU-hours", "gpu_hours"), bars(rows, "gpu_hours"),
  column("Dollars", "usd", dollars), column("kWh", "kwh"),
], rows);

function reportResult(report) {
  const tile = (name, key, format = rounded) => [name, report[key] !== null && format(report[key])];
  const [largest] = report.waste;
  return {
    summary: largest.usd_per_month
      ? [h("strong", {}, `${dollars(report.waste_usd_per_month)} a month is wasted`), `. The most: ${WASTE[largest.kind].toLowerCase()}.`]
      : "These files show no waste that has a price.",
    content: [
      facts([
        ["Period", report.period_start && [report.period_start.slice(0, 10), h("small", {}, `to ${report.period_end.slice(0, 10)}`)]],
        ["GPUs", report.gpus && [whole(report.gpus), report.down_gpus !== null && h("small", {}, `${whole(report.down_gpus)} down`)]],
        tile("GPU-hours", "gpu_hours"), tile("Dollars", "usd", dollars), tile("kWh", "kwh"),
      ], "tiles"),
      warnings(report.warnings),
      section("Waste", [
        ["Kind", (row) => WASTE[row.kind], "text"],
        column("Dollars a month", "usd_per_month", dollars),
        column("GPU-hours a month", "gpu_hours_per_month"),
        ["What to do", (row) => [withCode(row.what_to_do), h("small", {}, row.finding)], "text prose"],
      ], report.waste),
      section("Inventory", [
        text("GPU", "gpu"), column("Nodes", "nodes"), column("GPUs", "gpus"), column("Down", "down_gpus"),
        column("Allocated", "allocated_share", percent), column("A GPU-hour", "usd_per_gpu_hour", dollars),
      ], report.inventory),
      section("Nodes that are down", [text("Node", "node"), text("GPU", "gpu"), column("GPUs", "down_gpus"), text("Reason", "reason")], report.down),
      use("GPU", report.by_gpu), use("queue", report.by_queue), use("account", report.by_account),
      use("user", report.by_user), use("week", report.by_week),
      section("Waits by size", [
        text("GPUs", "gpus"), column("Jobs", "jobs"), column("Median", "median_s", time), column("9 in 10 within", "p90_s", time),
        bars(report.waits, "p90_s"), column("Still waiting", "still_waiting"),
      ], report.waits),
      section("Measured by DCGM", [
        text("GPU", "gpu"), column("GPUs", "gpus"), column("Busy", "utilisation", percent), column("Watts each", "power_w"), column("kWh", "kwh"),
      ], report.measured),
      card("What the data cannot show", h("ul", {}, report.cannot_show.map(sentence)), assumptions(report.assumptions)),
    ],
  };
}

async function exportCommands(signal) {
  const commands = Object.entries(await call("v1/cluster/exports", undefined, signal))
    .flatMap(([file, bySystem]) => Object.entries(bySystem).map(([system, command]) => ({ file, system, command })))
    .filter(({ system }) => system !== "vLLM");
  return {
    summary: "Choose any of the three files.",
    content: section("How to export them", [
      text("File", "file"), text("From", "system"), ["Command", (row) => h("code", {}, row.command), "text prose"],
    ], commands),
  };
}

export const cluster = {
  tab: "Cluster",
  title: "Report on a cluster",
  intro: "What you own, what it was used for and what was wasted. The server reads the files, and keeps nothing.",
  action: "Make the report",
  waiting: "Reading the files…",
  example: {},
  forgetsFiles: true,
  fields: () => [
    ...Object.entries(FILES).map(([name, description]) =>
      ({ name, description, kind: "file", width: "wide", errors: name === "jobs" ? ["body"] : [] })),
    PRICES,
    { name: "hide_names", type: "boolean", default: false, description: "Show numbers for the names of users and accounts." },
    { name: "gpu", description: "The GPU where the files name none, or what your names mean.", placeholder: "like rtx30=rtx-3090", more: true },
    { name: "gpus_per_node", type: "integer", default: 8, description: "For a history that counts only nodes.", more: true },
    { name: "timezone", description: "That of dates with no zone.", placeholder: "like Europe/Oslo", more: true },
    { name: "sacct_format", label: "sacct's fields", description: "Its --format, if it printed no header.", width: "wide", more: true },
  ],
  async answer(_, signal, typed) {
    const chosen = Object.keys(FILES).filter((name) => typed[name]);
    if (!chosen.length) return exportCommands(signal);
    for (const name of chosen) typed[name] = { base64: await base64OfFile(await packed(typed[name]), name) };
    return reportResult(await call("v1/cluster/report", typed, signal));
  },
};
