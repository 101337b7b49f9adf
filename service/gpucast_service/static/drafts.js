// What was typed and is no longer in sight: in other tabs, and in fields that a switch hid.

import { labelOf } from "./wording.js";

const byTab = new Map();
const bySwitch = new Map();
let ownPrices = "";

/** An example's prices are not the reader's, so they stay in their tab. */
export function noteDraft(name, view, values) {
  byTab.set(name, values);
  if ("prices" in values && values.prices !== view.example?.prices) ownPrices = values.prices;
}

/** What a tab opens with. */
export function draftOf(name, view) {
  const values = { ...view.defaults, ...(byTab.get(name) ?? view.example) };
  const hasPrices = !view.withoutPrices?.(values);
  return { ...values, ...(hasPrices && { prices: ownPrices || (values.prices && view.example?.prices) }) };
}

/** The values after `switched` changed from `was`. A field that both forms have keeps its text. */
export function acrossSwitch(name, view, switched, was, values, [before, after]) {
  bySwitch.set(`${name} ${was}`, values);
  const start = bySwitch.get(`${name} ${values[switched]}`) ?? view.startOf?.(values[switched]) ?? {};
  const carries = (field) => before.some((old) => old.name === field.name && labelOf(old) === labelOf(field)) &&
    (values[field.name] ? (field.name === switched || (field.enum?.flat().includes(values[field.name]) ?? true)) : !field.required);
  return Object.fromEntries(after.map((field) => [field.name, (carries(field) ? values : start)[field.name]]));
}
