// A form made from fields, which are JSON Schemas with a name. Errors are shown at their field.

import { controlFor } from "./controls.js";
import { fill, h } from "./dom.js";
import { inFormsWords, labelOf } from "./wording.js";

function fieldBox(field, hint, onSwitch) {
  const control = controlFor(field);
  const { input } = control;
  const id = `field-${field.name}`;
  const error = h("p", { class: "error", id: `${id}-error`, role: "alert" });
  const description = inFormsWords(field.description ?? "");
  const help = h("small", { id: `${id}-help` }, description);
  input.id = id;
  input.setAttribute("aria-describedby", `${error.id} ${help.id}`);
  if (field.required) input.setAttribute("aria-required", "true");
  if (!field.more) input.addEventListener("focus", () => (hint.textContent = description));
  if (field.switches) input.addEventListener("change", () => onSwitch(field.name));
  const label = h("label", { for: id }, labelOf(field));
  const box = h("div", { class: `field ${field.width ?? ""}` }, label, input, control.extra, error, help);
  return { ...control, field, error, box };
}

export class Form {
  /** `onSubmit` gets the values, and the name of the field that changes the others, if that was the cause. */
  constructor(fields, action, onSubmit) {
    const hint = h("p", { class: "hint", "aria-hidden": "true" });
    const submit = (switched) => onSubmit(this.read(), switched);
    const boxes = (more) => this.boxes.filter(({ field }) => Boolean(field.more) === more).map(({ box }) => box);
    this.boxes = fields.map((field) => fieldBox(field, hint, submit));
    this.error = h("p", { class: "error", role: "alert" });
    this.count = h("span");
    this.more = h("details", {}, h("summary", {}, "More settings", this.count), h("div", { class: "fields" }, boxes(true)));
    this.element = h("form", {
      class: "card",
      onsubmit(event) {
        event.preventDefault();
        submit();
      },
      onkeydown(event) {
        if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
        event.preventDefault();
        submit();
      },
    },
    h("div", { class: "fields main" }, boxes(false), h("button", { class: "primary" }, action)),
    hint,
    boxes(true).length > 0 && this.more,
    this.error);
  }

  read() {
    return Object.fromEntries(this.boxes.map(({ field, read }) => [field.name, read()]));
  }

  write(values) {
    for (const { field, write, input, error } of this.boxes) {
      write(values[field.name] ?? "");
      input.removeAttribute("aria-invalid");
      error.textContent = "";
    }
    this.error.textContent = "";
    const set = this.boxes.filter(({ field }) => field.more && values[field.name]);
    this.count.textContent = set.length ? `: ${set.map(({ field }) => labelOf(field)).join(", ")}` : "";
  }

  /** `model.hidden_size` belongs to `model`. A field's `errors` lists what else the service calls it. */
  showProblem({ field: place = "", message }, takeFocus) {
    const named = (matches) => this.boxes.find(({ field }) => [field.name, ...(field.errors ?? [])].some(matches));
    const found = named((name) => name === place) ?? named((name) => place.startsWith(`${name}.`));
    fill(found?.error ?? this.error, inFormsWords(message, found?.field), found?.pointAt?.(message));
    if (!found) return;
    found.input.setAttribute("aria-invalid", "true");
    if (found.field.more) this.more.open = true;
    if (!takeFocus) return;
    found.input.focus();
    found.error.scrollIntoView({ block: "nearest" });
  }
}
