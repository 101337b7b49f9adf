// Shows the view that the address names: its form, and then its answer.

import { addressOf, readAddress, replaceAddress } from "./address.js";
import { Problem, vocabulary } from "./api.js";
import { fill, h } from "./dom.js";
import { acrossSwitch, draftOf, noteDraft } from "./drafts.js";
import { Form } from "./form.js";
import { outlast } from "./kept.js";
import { clearTools, showHandOn, showProgress } from "./tools.js";
import { typedValues } from "./values.js";
import { accuracy } from "./views/accuracy.js";
import { cluster } from "./views/cluster.js";
import { fleet } from "./views/fleet.js";
import { kernel, mlir, other, serving, training } from "./views/workloads.js";
import { useLabelsOf } from "./wording.js";

const VIEWS = new Map(Object.entries({ serving, training, kernel, mlir, other, fleet, cluster, accuracy }));
const [question, status, result] = ["question", "status", "result"].map((id) => document.getElementById(id));
const links = new Map([...VIEWS].map(([name, view]) => [name, h("a", { href: `#${name}` }, view.tab)]));
let shown = {};
let running = new AbortController();

/** The address's values, under what has been typed since. */
const draft = () => ({ ...readAddress().values, ...shown.form?.read() });

/** A tab's link leads back to what was typed there. */
function updateLinks() {
  if (shown.form) noteDraft(shown.name, shown.view, draft());
  for (const [name, link] of links) link.href = addressOf(name, draftOf(name, VIEWS.get(name)));
}

function showHeading(name, view) {
  document.title = `${view.tab} · gpucast`;
  document.querySelector("h1").textContent = view.title;
  document.getElementById("intro").textContent = view.intro;
  for (const [each, link] of links) link.ariaCurrent = each === name ? "page" : null;
}

function go(values, options) {
  const address = addressOf(shown.name, values);
  if (address !== location.hash) history.pushState(null, "", address);
  show(options);
}

function submit(typed, switched) {
  const { name, view, fields, known } = shown;
  const { values: before } = readAddress();
  const carried = Object.fromEntries((view.carried ?? []).map((key) => [key, before[key]]));
  const values = switched ? acrossSwitch(name, view, switched, before[switched], typed, [fields, view.fields(typed, known)]) : typed;
  go({ ...values, ...carried }, { takeFocus: !switched });
}

/** A link in an answer changes a few values, and what has been typed since goes with them. */
function follow(event) {
  const link = event.target.closest(`a[href^="#${shown.name}?"]`);
  if (!link || !shown.form || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [before, after] = [shown.answered, readAddress(link.hash).values];
  const changed = Object.keys({ ...before, ...after }).filter((key) => (before[key] ?? "") !== (after[key] ?? ""));
  go({ ...draft(), ...Object.fromEntries(changed.map((key) => [key, after[key]])) });
}

/** The form stays while its fields do, and the keyboard keeps its place when they change. */
function formFor(fields, known) {
  useLabelsOf(fields);
  if (JSON.stringify(shown.fields) !== JSON.stringify(fields)) {
    const focused = document.activeElement.id;
    Object.assign(shown, { fields, known, form: new Form(fields, shown.view.action, submit) });
    fill(question, shown.form.element);
    document.getElementById(focused)?.focus();
  }
  return shown.form;
}

async function answer(view, values, signal) {
  const known = await vocabulary();
  signal.throwIfAborted();
  const fields = view.fields(values, known);
  formFor(fields, known).write(values);
  updateLinks();
  const names = [...fields.map((field) => field.name), ...(view.carried ?? [])];
  const unknown = Object.keys(values).find((key) => values[key] && !names.includes(key));
  if (unknown) throw new Problem("", `The link sets "${unknown}", which this form lacks. Check the fields, and ask again.`);
  if (!view.forgetsFiles) outlast(values);
  return view.answer(values, signal, typedValues(fields, values));
}

/** Replace the answer. If the keyboard was in the old one, it stays near where it was. */
function display(summary, content) {
  const focused = document.activeElement.closest("#result, #tools") && document.activeElement;
  clearTools();
  fill(status, summary);
  fill(result, content);
  result.ariaBusy = "false";
  if (focused) (document.getElementById(focused.id) ?? result.querySelector("input:checked") ?? status).focus();
}

function cancel() {
  running.abort();
  display("Cancelled.");
}

async function show({ takeFocus = false } = {}) {
  running.abort();
  const { signal } = (running = new AbortController());
  const address = readAddress();
  const name = VIEWS.has(address.view) ? address.view : "serving";
  const view = VIEWS.get(name);
  const values = name === address.view && address.values ? { ...view.defaults, ...address.values } : draftOf(name, view);
  replaceAddress(addressOf(name, values));
  if (shown.name !== name) {
    shown = { name, view };
    fill(question);
    fill(result);
  }
  showHeading(name, view);
  status.textContent = view.waiting;
  result.ariaBusy = "true";
  showProgress(cancel);
  const reveal = () => takeFocus && status.parentElement.scrollIntoView({ block: "nearest" });
  reveal();
  try {
    const { summary, content, downloads = [] } = await answer(view, values, signal);
    if (signal.aborted) return;
    shown.answered = values;
    display(summary, content);
    if (content) showHandOn(downloads, values, signal);
    reveal();
  } catch (problem) {
    if (signal.aborted) return;
    const wasInAnswer = result.contains(document.activeElement);
    display(null, !shown.form && [
      h("p", { class: "error", role: "alert" }, problem.message),
      h("button", { onclick: () => show() }, "Try again"),
    ]);
    shown.form?.showProblem(problem, takeFocus || wasInAnswer);
    if (!(problem instanceof Problem)) reportError(problem);
  }
}

fill(document.querySelector("nav"), [...links.values()]);
question.addEventListener("change", updateLinks);
result.addEventListener("click", follow);
addEventListener("hashchange", () => show());
show();
