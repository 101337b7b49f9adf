// From the text in a field to the JSON of a request. Numbers go as they were typed, and the service reads them.

import { Problem } from "./api.js";
import { keptAs } from "./kept.js";
import { LONG_TEXT } from "./controls.js";

const items = (text) => text.split(/[;\n]|,(?!\d{3}\b)/).map((item) => item.trim()).filter(Boolean);

function byGpu(text, field) {
  const found = new Map();
  for (const item of items(text)) {
    const [, gpu, amount] = item.match(/^(.+?)\s*[=:]\s*(.+)$/) ?? [];
    if (!gpu) throw new Problem(field.name, `Cannot read "${item}". Write it ${field.placeholder}, with no decimal comma.`);
    if (found.has(gpu)) throw new Problem(field.name, `${gpu} is there twice. Keep one.`);
    found.set(gpu, amount);
  }
  return Object.fromEntries(found);
}

function typed(text, field) {
  const types = [field.type].flat();
  if (field.kind === "names") return items(text);
  if (field.kind === "by-gpu") return byGpu(text, field);
  if (field.kind === "code") {
    if (!text.startsWith(`${LONG_TEXT}~`)) return text;
    if (keptAs(text)) return keptAs(text);
    throw new Problem(field.name, "The program was too long for a link. Paste it again.");
  }
  if (types.includes("object") && text.startsWith("{")) {
    try {
      return JSON.parse(text);
    } catch (error) {
      throw new Problem(field.name, `That starts as JSON but is not: ${error.message}`);
    }
  }
  if (types.includes("boolean") && ["true", "false"].includes(text)) return text === "true";
  return text;
}

/** The fields that are filled in, by name. */
export function typedValues(fields, values) {
  const given = fields.filter((field) => values[field.name]?.trim());
  const textOf = ({ name, kind }) => (kind === "code" ? values[name] : values[name].trim());
  return Object.fromEntries(given.map((field) => [field.name, typed(textOf(field), field)]));
}

/** A request from fields whose names are places in it, like `slo.ttft_ms`. */
export function nested(typed) {
  const request = {};
  for (const [place, value] of Object.entries(typed)) {
    const keys = place.split(".");
    keys.slice(0, -1).reduce((section, key) => (section[key] ??= {}), request)[keys.at(-1)] = value;
  }
  return request;
}
