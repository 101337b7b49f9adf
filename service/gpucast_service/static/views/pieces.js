// Small parts that results share.

import { addressWith } from "../address.js";
import { h } from "../dom.js";
import { NONE, range } from "../format.js";
import { inFormsWords, settingWords } from "../wording.js";

const BASES = {
  measured_gpu: ["measured", "This GPU was measured on work like this."],
  calibrated: ["calibrated", "Corrected by your own measurements."],
  transferred: ["transferred", "From other GPUs or formats, or counted."],
  extrapolated: ["extrapolated", "Outside what was measured."],
};

export function basisBadge(basis) {
  const [text, title] = BASES[basis] ?? [basis];
  return h("span", { class: `badge ${basis}`, title }, text);
}

export const estimate = (one, format) => (one ? [format(one.value), h("small", {}, range(one, format))] : NONE);

/** An answer in words: one that stands out, and then the rest. */
export const headline = (first, ...rest) => [h("strong", {}, first.replaceAll(" x ", " × ")), h("p", {}, rest)];

/** A link that asks again with some fields changed. */
export const tryLink = (change, more) => h("a", { href: addressWith({ ...change, ...more }) }, settingWords(change));

export const card = (title, ...content) => h("section", { class: "card" }, h("h2", {}, title), content);

export const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));

export const sentence = (text) => h("li", {}, withCode(inFormsWords(text)));

export const warnings = (sentences) =>
  sentences.length > 0 && h("ul", { class: "warnings", "aria-label": "Warnings" }, sentences.map(sentence));

export const assumptions = (sentences = []) =>
  sentences.length > 0 && h("details", {}, h("summary", {}, "Assumptions"), h("ul", {}, sentences.map(sentence)));

/** Pairs of a name and a value. One with no value is left out. */
export const facts = (pairs, kind = "facts") =>
  h("dl", { class: kind }, pairs.filter(([, value]) => value).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export const scroller = (label, table) => h("div", { class: "scroller", role: "region", "aria-label": label, tabindex: 0 }, table);

/** Each column is its heading, the cell of a row, and "text" if it is not of numbers. The first names the row. */
export function table(label, columns, rows) {
  const cell = (row, [, content, kind], at) => h(at ? "td" : "th", { class: kind, scope: at ? null : "row" }, content(row));
  return scroller(label, h("table", {},
    h("thead", {}, h("tr", {}, columns.map(([name, , kind]) => h("th", { scope: "col", class: kind }, name)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, columns.map((column, at) => cell(row, column, at)))))));
}
