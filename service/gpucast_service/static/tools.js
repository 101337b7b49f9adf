// What stands beside an answer: progress and Cancel while it is made, and then ways to hand it on.

import { progress } from "./api.js";
import { fill, h } from "./dom.js";
import { keptAs } from "./kept.js";

const tools = document.getElementById("tools");
// A quick answer comes with no flash of these.
const PATIENCE_MS = 700;
let ticking;

function showTools(...content) {
  clearInterval(ticking);
  fill(tools, content);
}

export const clearTools = () => showTools();

export function showProgress(onCancel) {
  const [start, bar, text] = [Date.now(), h("progress", { "aria-label": "Progress" }), h("span")];
  let step = "";
  showTools();
  ticking = setInterval(async () => {
    text.textContent = `${step}${Math.round((Date.now() - start) / 1000)} s`;
    if (!bar.isConnected) fill(tools, text, bar, h("button", { onclick: onCancel }, "Cancel"));
    const place = await progress();
    if (!place) return;
    Object.assign(bar, { max: place.total, value: place.done });
    step = `${place.step}, ${place.done + 1} of ${place.total} · `;
  }, PATIENCE_MS);
}

function save(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60e3);
}

/** Each download is its label, its file's name and what makes its bytes. */
export function showHandOn(downloads, values, signal) {
  const note = h("p", { class: "note", role: "status" });
  const button = (label, act) => h("button", {
    async onclick({ target }) {
      if (target.ariaDisabled) return;
      target.ariaDisabled = "true";
      fill(note, "Working…");
      fill(note, await act().catch((problem) => problem.message));
      target.ariaDisabled = null;
    },
  }, label);

  async function copyLink() {
    // A page that is served over plain HTTP has no clipboard.
    const isCopied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
    const lacks = Object.values(values).some(keptAs) && ` A link holds no file, so send ${downloads.length ? "the plan file" : "that"} too.`;
    return [isCopied ? "Copied." : ["Copy this: ", h("code", { class: "quoted" }, location.href)], lacks];
  }

  showTools(
    button("Copy link", copyLink),
    downloads.map(([label, name, make]) => button(`↓ ${label}`, async () => (save(name, await make(signal)), `Saved ${name}.`))),
    note);
}
