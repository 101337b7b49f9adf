// One workload on many GPUs: the table, and beside it the GPU that is picked.

import { addressWith, replaceAddress } from "../address.js";
import { fill, h } from "../dom.js";
import { dollars, listed, milliseconds, plain, range } from "../format.js";
import { inFormsWords } from "../wording.js";
import { gpuDetail, nameOf, opsCard } from "./gpu-detail.js";
import { gpuTable } from "./gpu-table.js";
import { headline } from "./pieces.js";

const hasTypicalPrice = (entry) => entry.rank && entry.answer.notices.some(({ code }) => code === "typical_prices");

function goalWords({ op, concurrency = 1, rate_rps: rate, slo }, { budget }) {
  if (op === "llm_training") return slo ? `It should meet your deadline, and could take ${range(budget.days, plain)} days. ` : "";
  const load = rate ? `keeps up with ${rate} requests a second` : `serves ${Number(concurrency) === 1 ? "one user" : `all ${concurrency} users at once`}`;
  return `It ${load}${slo ? `, within your limits ${rate ? "for 95% of them" : "on average"}` : ""}. `;
}

const figuresOf = ({ answer, usd_per_million_runs: usd }) =>
  `${milliseconds(answer.runtime_ms.value)}${usd ? `, and ${dollars(usd.value)} for a million runs` : ""}`;

function summaryOf(entries, lead, asked) {
  const able = entries.filter((entry) => !entry.obstacle);
  const ranked = able.filter((entry) => entry.rank);
  const [best] = able;
  if (!best) return headline("None of these GPUs can do it.", "Each row says why.");
  const count = entries.length > able.length ? ` ${able.length} of the ${entries.length} GPUs can do it.` : "";
  const rivals = best.indistinguishable_from;
  const [leastRent] = able.filter((entry) => entry.setup?.usd_per_month).sort((a, b) => a.setup.usd_per_month - b.setup.usd_per_month);
  const [first, more] = best.setup ? inFormsWords(best.setup.summary).split("; ") : [`${best.gpu}: ${figuresOf(best)}.`];
  return headline(
    more ? `${first}.` : first,
    more && `${more[0].toUpperCase()}${more.slice(1)} `,
    best.setup && goalWords(asked, best.answer),
    ranked.length > 1 && [
      `It is ${lead.best} of the ${ranked.length}${ranked.length < able.length ? " with a price" : ""}`,
      rivals.length ? `, but the intervals cannot tell it from ${listed(rivals)}.` : ", and its interval is clear of the others.",
    ],
    count,
    asked.op === "llm_inference" && leastRent?.setup.usd_per_month < best.setup.usd_per_month &&
      ` The least rent is that of ${nameOf(leastRent)}, at ${dollars(leastRent.setup.usd_per_month)} a month.`,
    !best.rank && " None that can do it has a price, so they are not ranked: give yours.",
    lead.by === "cost" && entries.some(hasTypicalPrice) && " These are typical prices: give your own.");
}

export function comparison(entries, columns, lead, wanted, asked) {
  const answered = entries.filter((entry) => !entry.answer.error);
  const shown = columns.filter((column) => column.by || answered.some(column.of));
  const detail = h("section", { class: "card detail", "aria-label": "The picked GPU" });
  const ops = h("div");
  const rows = gpuTable(entries, shown, lead, pick);

  function display(entry) {
    rows.mark(entry);
    fill(detail, gpuDetail(entry, answered, pick, asked));
    fill(ops, entry.answer.ops && opsCard(entry));
  }

  function pick(entry) {
    display(entry);
    replaceAddress(addressWith({ gpu: entry.gpu }));
  }

  display(answered.find((entry) => entry.gpu === wanted) ?? answered[0]);
  const isShort = entries.length <= 12;
  const list = h("div", { class: `list ${isShort ? "" : "long"}` }, h("div", { class: "card flush" }, rows.element), ops);
  return { summary: summaryOf(entries, lead, asked), content: h("div", { class: "comparison" }, list, detail) };
}
