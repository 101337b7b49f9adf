// The control for each kind of field. Each reads and writes the text that the address holds.

import { fill, h } from "./dom.js";
import { keep, keptAs, nameIn } from "./kept.js";

export const LONG_TEXT = "long-text";
const MOST_LINKED_CHARACTERS = 20_000;
const MOST_QUOTED_CHARACTERS = 300;
const VERBATIM = { spellcheck: "false", autocomplete: "off", autocapitalize: "off" };

function line(field) {
  const list = field.suggestions && h("datalist", { id: `${field.name}-suggestions` },
    field.suggestions.map(([value, label]) => h("option", { value }, label)));
  const input = h("input", {
    ...VERBATIM,
    list: list?.id,
    placeholder: field.placeholder ?? field.default,
  });
  return { input, extra: list, read: () => input.value, write: (text) => (input.value = text) };
}

function choice(field) {
  const input = h("select");
  const choices = field.type === "boolean" ? [["true", "yes"], ["false", "no"]] : field.enum.map((one) => [one].flat());
  const labelOf = (value) => choices.find(([known]) => known === value)?.at(-1) ?? value;
  const unset = field.default === undefined ? "default" : `default (${labelOf(String(field.default))})`;
  const write = (text) => {
    // A value from a link is shown even if it is no choice, so that it is refused and not dropped.
    const values = new Set([...(field.required ? [] : [""]), ...choices.map(([value]) => value), text]);
    fill(input, [...values].map((value) => h("option", { value }, value ? labelOf(value) : unset)));
    input.value = text;
  };
  return { input, read: () => input.value, write };
}

function code() {
  const input = h("textarea", { ...VERBATIM, rows: 10, wrap: "off" });
  const note = h("p", { class: "note" });
  return {
    input,
    extra: note,
    read: () => (input.value.length > MOST_LINKED_CHARACTERS ? keep(LONG_TEXT, input.value) : input.value),
    write(text) {
      const isLong = text.startsWith(`${LONG_TEXT}~`);
      input.value = isLong ? (keptAs(text) ?? "") : text;
      note.textContent = isLong && input.value ? "This is too long for a link, so the link holds only the settings." : "";
    },
    /** Select the line that a message names, and quote it. */
    pointAt(message) {
      const number = Number(message.match(/\bline (\d+)/i)?.[1]);
      const lines = input.value.split("\n");
      if (!(number <= lines.length && number > 0)) return null;
      const start = lines.slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
      input.setSelectionRange(start, start + lines[number - 1].length);
      input.scrollTo(0, (number - 4) * parseFloat(getComputedStyle(input).lineHeight));
      return h("code", { class: "quoted" }, `${number}: ${lines[number - 1].trim().slice(0, MOST_QUOTED_CHARACTERS)}`);
    },
  };
}

function file() {
  const input = h("input", { type: "file" });
  let missing = "";
  return {
    input,
    read: () => (input.files.length ? keep(input.files[0].name, input.files[0]) : missing),
    write(key) {
      const chosen = new DataTransfer();
      if (keptAs(key) instanceof File) chosen.items.add(keptAs(key));
      input.files = chosen.files;
      missing = key && !chosen.files.length ? nameIn(key) : "";
    },
  };
}

export function controlFor(field) {
  if (field.kind === "code") return code();
  if (field.kind === "file") return file();
  return field.enum || field.type === "boolean" ? choice(field) : line(field);
}
