// The columns that each kind of workload is compared on. `by` is what the service calls the ranking.

import { h } from "../dom.js";
import { boardWatts, compact, dollars, joules, milliseconds, percent, plain } from "../format.js";

const column = (label, name, format, more) => ({ label, format, of: (entry) => entry.answer[name] ?? entry[name], ...more });
const noted = (value, note) => [value, h("small", {}, note)];

/** One from a setup's figure, which has no interval. */
const ofSetup = (label, name, cell) =>
  ({ label, of: (entry) => entry.setup?.[name], cell: ({ setup }) => (setup?.[name] ? cell(setup) : h("small", {}, "no price")) });

/** At a rate the limits are on the 95th percentile, so that stands under the mean. */
const latency = (label, name, more) => column(label, name, milliseconds, {
  ...more,
  cell: ({ answer }) => answer.percentiles?.[name] && noted(milliseconds(answer[name].value), `p95 ${milliseconds(answer.percentiles[name].p95)}`),
});

const FASTEST = { by: "runtime", best: "the fastest" };

export const SERVING_COLUMNS = [
  ofSetup("Rent an hour", "usd_per_hour", (setup) => noted(dollars(setup.usd_per_hour), `${dollars(setup.usd_per_month)} a month`)),
  ofSetup("A million tokens", "usd_per_million_input_tokens", (setup) =>
    [h("div", {}, `${dollars(setup.usd_per_million_input_tokens)} in`), `${dollars(setup.usd_per_million_output_tokens)} out`]),
  column("A million out, with prompts", "usd_per_million_tokens", dollars, { by: "cost", best: "the cheapest for a token", first: true }),
  column("Tokens a second", "output_tokens_per_s", plain, { by: "throughput", best: "the one that serves the most tokens", descending: true }),
  latency("First token", "ttft_ms", { by: "ttft", best: "the soonest with the first token" }),
  latency("Per token", "tpot_ms", { by: "tpot", best: "the fastest for each token" }),
];

export const TRAINING_COLUMNS = [
  { label: "Whole run", format: (usd) => (usd < 1e5 ? dollars(usd) : `$${compact(usd)}`), of: (entry) => entry.answer.budget?.usd },
  { label: "Days", format: plain, of: (entry) => entry.answer.budget?.days },
  ofSetup("Rent an hour", "usd_per_hour", (setup) => dollars(setup.usd_per_hour)),
  column("A million tokens", "usd_per_million_tokens", dollars, { by: "cost", best: "the cheapest", first: true }),
  column("Step", "runtime_ms", milliseconds, FASTEST),
  column("MFU", "mfu", (share) => percent(share, 0)),
];

export const KERNEL_COLUMNS = [
  column("Runtime", "runtime_ms", milliseconds, { ...FASTEST, first: true }),
  column("A million runs", "usd_per_million_runs", dollars, { by: "cost", best: "the cheapest" }),
  column("Energy", "energy_j", joules, { by: "energy", best: "the one that takes the least energy" }),
  column("Power", "power_w", boardWatts),
  { label: "Of its roof", of: () => true, cell: (entry) => noted(percent(entry.speed_of_light_share, 0), entry.answer.bound) },
];
