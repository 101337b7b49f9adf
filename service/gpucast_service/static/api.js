// Calls to the service. Paths are relative, so the page also works under a proxy's prefix.

import { askForToken, token } from "./token.js";

/** Something that the reader can mend, and the field that it is about. */
export class Problem extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

// Another site's page cannot send the second, so the service trusts it behind a proxy that rewrites Host.
const POSTED = { "Content-Type": "application/json", "X-Requested-With": "gpucast" };

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

/** The last question, by the id that it was sent with. */
let lastPosted;
export const progress = () => lastPosted && call(`v1/progress?request_id=${lastPosted}`).catch(() => null);

export async function send(path, body, signal) {
  const sent = token();
  if (body) lastPosted = `page-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...(body && { ...POSTED, "X-Request-Id": lastPosted }), ...(sent && { Authorization: `Bearer ${sent}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Problem("", "The server cannot be reached. Is gpucast serve still running?");
  });
  if (response.ok) return response;
  const refused = response.status === 401 || (response.status === 403 && sent);
  if (refused && (token() !== sent || (await askForToken()))) return send(path, body, signal);
  const { error } = await response.json().catch(() => ({}));
  throw new Problem(error?.field ?? "", error?.message ?? `The server answered with status ${response.status}.`);
}

let described;

/** What forms are made from: each op's schema, which ops are whole workloads, a plan's schema, and the models and GPUs. */
export async function vocabulary() {
  if (!described) {
    const [openapi, models, gpus] = await Promise.all(["openapi.json", "v1/models", "v1/gpus"].map((path) => call(path)));
    const { Query, Answer, Plan } = openapi.components.schemas;
    const workloads = Answer.allOf.map((branch) => branch.if.properties.op.const);
    const scored = openapi.paths["/v1/accuracy/applicable"].get.parameters.find(({ name }) => name === "workload").schema.enum;
    described = { ops: new Map(Query.oneOf.map((op) => [op.title, op])), workloads, plan: Plan, models, gpus, scored };
  }
  return described;
}
