// The service names fields as its API does. Here they get the labels of the form that is shown.

import { words } from "./format.js";

let labels = new Map();

export const labelOf = (field) => field.label ?? words(field.name.split(".").pop());

export function useLabelsOf(fields) {
  const namesOf = ({ name }) => [name, name.split(".").pop(), ...(name === "prices" ? ["usd_per_gpu_hour"] : [])];
  // Of two fields that end alike, the first has the short name.
  labels = new Map(fields.toReversed().flatMap((field) => namesOf(field).map((name) => [name, labelOf(field)])));
}

const NOT_HERE = [
  [" Give usd_per_gpu_hour or a price table.", " Add it to your prices."],
  [" For a GPU that the catalogue lacks, give its spec sheet.", ""],
  ["give the object in its config.json", "paste what is in its config.json"],
  [/`--([a-z-]+) ([^`]+)`/g, (_, flag, value) => `${value.replace(/ --/g, " and ")} in ${quoted(flag.replaceAll("-", "_"))}`],
  [/\bthe SLO\b/g, "the goal"],
  [/\bprices\.([\w.-]*\w)/g, "The price of $1"],
  [/\bzero (\d)/g, "ZeRO stage $1"],
];
// What is in quotes is the reader's own text. A name is known by its underscore or dot, or is no English word.
const NAME = /(?<!\w)'[^']*'|"[^"]*"|`[^`]*`|\b(?:[a-z]+(?:[._][a-z]+)+|dtype|concurrency)\b/g;
const quoted = (name) => (labels.has(name) ? `“${labels.get(name)}”` : name);

/** A message about a `field` often opens with its name. */
export function inFormsWords(text, field) {
  const opening = field && text.match(/^[\w.]+(?=:| must| is | has )/)?.[0];
  const own = opening && labels.get(opening) === labelOf(field) ? text.replace(opening, quoted) : text;
  return NOT_HERE.reduce((changed, [said, meant]) => changed.replace(said, meant), own).replace(NAME, quoted);
}

export const settingWords = (change) => Object.entries(change)
  .map(([name, value]) => `${labels.get(name) ?? name}${value === true ? "" : ` ${value}`}`)
  .join(", ");
