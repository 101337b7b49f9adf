// What is too large for a link: files and long programs. The address has their key, and this browser has them for a day.

import { Problem } from "./api.js";

const MOST_BYTES = 64 * 2 ** 20;
const KEPT_MS = 24 * 3600e3;
const kept = new Map();
const outcome = (request) => new Promise((resolve) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => resolve(null);
});

// Where a browser allows no storage, they last until the page is reloaded.
const database = await outcome(Object.assign(indexedDB.open("gpucast"), {
  onupgradeneeded: ({ target }) => target.result.createObjectStore("kept", { keyPath: "key" }),
}));
const store = () => database?.transaction("kept", "readwrite").objectStore("kept");
for (const { key, content, since } of (database && (await outcome(store().getAll()))) ?? []) {
  if (Date.now() - since < KEPT_MS) kept.set(key, content);
  else store().delete(key);
}

export function keep(name, content) {
  const known = [...kept].find(([, other]) => other === content);
  const key = known?.[0] ?? `${name}~${Math.random().toString(36).slice(2, 8)}`;
  kept.set(key, content);
  return key;
}

/** Let what a question names outlast a reload. */
export function outlast(values) {
  for (const key of Object.values(values)) {
    const content = kept.get(key);
    if (content && !(content.size > MOST_BYTES)) store()?.put({ key, content, since: Date.now() });
  }
}

export const keptAs = (key) => kept.get(key);
export const nameIn = (key) => key.replace(/~\w*$/, "");

function fileAt(key, field) {
  if (!key) throw new Problem(field, "Choose a file.");
  if (!kept.has(key)) throw new Problem(field, `A link holds no file. Choose ${nameIn(key)} again.`);
  return kept.get(key);
}

const tooLarge = (file, field) => new Problem(field, `${file.name} is too large to send. Use the gpucast command.`);

export const textOfFile = (key, field) => fileAt(key, field).text().catch(() => "");

export function base64OfFile(key, field) {
  const file = fileAt(key, field);
  if (file.size > MOST_BYTES) throw tooLarge(file, field);
  if (!file.size) throw new Problem(field, `${file.name} is empty.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").pop());
    reader.onerror = () => reject(new Problem(field, `${file.name} has changed. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

const packedKeys = new Map();

// A request holds 16 MiB, so a large file is gzipped. The server unpacks and decodes it as the CLI would.
export async function packed(key) {
  const file = keptAs(key);
  if (!(file?.size > 2 ** 20) || /\.gz$/i.test(file.name)) return key;
  if (!packedKeys.has(key)) {
    const content = await new Response(file.stream().pipeThrough(new CompressionStream("gzip"))).blob().catch(() => null);
    if (!content) return key;
    packedKeys.set(key, keep(file.name, new File([content], file.name)));
  }
  return packedKeys.get(key);
}
