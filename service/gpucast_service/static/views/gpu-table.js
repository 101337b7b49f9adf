// A row for each GPU. Their names are radio buttons, so the arrow keys move between them.

import { addressWith } from "../address.js";
import { intervalBar, stackedBar } from "../charts/bars.js";
import { h } from "../dom.js";
import { bytes, outOf } from "../format.js";
import { inFormsWords } from "../wording.js";
import { memoryParts, nameOf, shortfall } from "./gpu-detail.js";
import { basisBadge, estimate, scroller } from "./pieces.js";

const IN_SIGHT = 12;

function heading(column, lead) {
  const link = column.by && h("a", { id: `by-${column.by}`, href: addressWith({ by: column.by, gpu: "" }), title: "Rank by this" }, column.label);
  const order = column.descending ? "descending" : "ascending";
  return h("th", { scope: "col", "aria-sort": column === lead && order }, link ?? column.label);
}

function nameCell(entry, radio) {
  const { answer } = entry;
  // The headline speaks of typical prices.
  const warnings = answer.notices.filter(({ code }) => code !== "typical_prices").map(({ text }) => inFormsWords(text));
  const count = warnings.length;
  return h("th", { scope: "row" },
    h("label", {}, radio, nameOf(entry)),
    Boolean(entry.setup?.words) && h("small", { class: "prose" }, inFormsWords(entry.setup.words)),
    h("small", {},
      !entry.obstacle && basisBadge(answer.basis.runtime),
      count > 0 && h("span", { class: "count", title: warnings.join("\n") }, `⚠\ufe0e ${count}`, h("span", { class: "unseen" }, " warnings"))));
}

function memoryCell({ answer, capacity_bytes }) {
  return h("td", { class: "memory minor" },
    stackedBar(memoryParts(answer), capacity_bytes, bytes),
    h("small", {}, outOf(answer.memory_bytes.value, capacity_bytes, bytes)));
}

export function gpuTable(entries, columns, lead, onPick) {
  const tops = entries.filter((entry) => entry.rank).map((entry) => lead.of(entry).high);
  // The slowest GPUs run off the end, or they would leave the rest no room.
  const most = Math.min(Math.max(...tops), 1.5 * Math.max(...tops.slice(0, IN_SIGHT)));
  const radios = new Map();
  const reasonCell = (text) => h("td", { class: "text", colspan: columns.length + 2 }, inFormsWords(text));
  const cell = (entry, column) => h("td", { class: column === lead && "lead", "data-label": column.label },
    column.cell?.(entry) ?? estimate(column.of(entry), column.format));

  function row(entry) {
    const { answer } = entry;
    if (answer.error) {
      return h("tr", { class: "failed" },
        h("th", { scope: "row" }, entry.gpu), reasonCell(answer.error.message));
    }
    radios.set(entry, h("input", { type: "radio", name: "gpu", value: entry.gpu, class: "unseen", onchange: () => onPick(entry) }));
    const pick = (event) => event.target.closest("label") || radios.get(entry).click();
    const short = shortfall(entry);
    return h("tr", { class: entry.obstacle ? "pickable unfit" : "pickable", onclick: pick },
      nameCell(entry, radios.get(entry)),
      entry.obstacle
        ? reasonCell(short ? `It does not fit: each GPU is ${short}.` : entry.obstacle)
        : [h("td", { class: "plot minor" }, entry.rank && intervalBar(lead.of(entry), most)), columns.map((column) => cell(entry, column)), memoryCell(entry)]);
  }

  const head = h("tr", {},
    h("th", { scope: "col" }, "GPU"),
    h("th", { scope: "col", class: "plot minor" }, lead.label),
    columns.map((column) => heading(column, lead)),
    h("th", { scope: "col", class: "text minor" }, "Memory"));
  return {
    element: scroller("GPUs side by side", h("table", { class: "gpus" }, h("thead", {}, head), h("tbody", {}, entries.map(row)))),
    mark: (entry) => (radios.get(entry).checked = true),
  };
}
