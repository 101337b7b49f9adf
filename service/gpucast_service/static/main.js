// Shows the view that the address names: its form, and then its answer.

import { addressOf, readAddress, replaceAddress } from "./address.js";
import { Problem, vocabulary } from "./api.js";
import { fill, h } from "./dom.js";
import { Form } from "./form.js";
import { typedValues } from "./values.js";
import { accuracy } from "./views/accuracy.js";
import { cluster } from "./views/cluster.js";
import { fleet } from "./views/fleet.js";
import { kernel, mlir, other, serving, training } from "./views/workloads.js";

const VIEWS = new Map(Object.entries({ serving, training, kernel, mlir, other, fleet, cluster, accuracy }));
const [question, status, result] = ["question", "status", "result"].map((id) => document.getElementById(id));
const links = new Map([...VIEWS].map(([name, view]) => [name, h("a", { href: `#${name}` }, view.tab)]));
let shown = {};
let running = new AbortController();

function showHeading(name, view) {
  document.title = `${view.tab} · gpucast`;
  document.querySelector("h1").textContent = view.title;
  document.getElementById("intro").textContent = view.intro;
  for (const [each, link] of links) link.ariaCurrent = each === name ? "page" : null;
  // A view's link leads back to its last question.
  links.get(name).href = location.hash;
}

function submit(name, view, values, switched) {
  const { values: before } = readAddress();
  const carried = Object.fromEntries((view.carried ?? []).map((key) => [key, before?.[key]]));
  const address = addressOf(name, { ...(switched ? view.switched(values) : values), ...carried });
  if (address !== location.hash) history.pushState(null, "", address);
  show({ takeFocus: !switched });
}

/** The form stays while its fields do, and the keyboard keeps its place when they change. */
function formFor(name, view, fields) {
  const layout = JSON.stringify(fields);
  if (shown.layout !== layout) {
    const focused = document.activeElement.id;
    shown = { name, layout, form: new Form(fields, view.action, (...given) => submit(name, view, ...given)) };
    fill(question, shown.form.element);
    document.getElementById(focused)?.focus();
  }
  return shown.form;
}

async function answer(name, view, values, signal) {
  if (!view.fields) return view.answer(values, signal);
  const fields = view.fields(values, await vocabulary());
  signal.throwIfAborted();
  formFor(name, view, fields).write(values);
  const known = [...fields.map((field) => field.name), ...(view.carried ?? [])];
  const unknown = Object.keys(values).find((key) => !known.includes(key));
  if (unknown) throw new Problem("", `The link sets "${unknown}", which this form lacks. Check the fields, and ask again.`);
  return view.answer(values, signal, typedValues(fields, values));
}

async function show({ takeFocus = false } = {}) {
  running.abort();
  const { signal } = (running = new AbortController());
  const address = readAddress();
  const name = VIEWS.has(address.view) ? address.view : "serving";
  const view = VIEWS.get(name);
  const values = { ...view.defaults, ...((name === address.view && address.values) || view.example) };
  replaceAddress(addressOf(name, values));
  if (shown.name !== name) {
    shown = { name };
    fill(question);
    fill(result);
  }
  showHeading(name, view);
  status.textContent = view.waiting;
  result.ariaBusy = "true";
  try {
    const { summary, content } = await answer(name, view, values, signal);
    if (signal.aborted) return;
    const focused = result.contains(document.activeElement) && document.activeElement.id;
    fill(status, summary);
    fill(result, content);
    if (focused) document.getElementById(focused)?.focus();
  } catch (problem) {
    if (signal.aborted) return;
    fill(status);
    fill(result, !shown.form && [
      h("p", { class: "error", role: "alert" }, problem.message),
      h("button", { onclick: () => show() }, "Try again"),
    ]);
    shown.form?.showProblem(problem, takeFocus);
    if (!(problem instanceof Problem)) reportError(problem);
  }
  result.ariaBusy = "false";
}

fill(document.querySelector("nav"), [...links.values()]);
addEventListener("hashchange", () => show());
show();
