// What is too large for a link: files and long programs. They stay in this tab, and the address has their key.

import { Problem } from "./api.js";

const MOST_BYTES = 64 * 2 ** 20;
const kept = new Map();

export function keep(name, content) {
  const known = [...kept].find(([, other]) => other === content);
  const key = known?.[0] ?? `${name}~${Math.random().toString(36).slice(2, 8)}`;
  kept.set(key, content);
  return key;
}

export const keptAs = (key) => kept.get(key);
export const nameIn = (key) => key.replace(/~\w*$/, "");

function fileAt(key, field) {
  if (!key) throw new Problem(field, "Choose a file.");
  if (!kept.has(key)) throw new Problem(field, `A link holds no file. Choose ${nameIn(key)} again.`);
  return kept.get(key);
}

const tooLarge = (file, field) => new Problem(field, `${file.name} is too large to send. Use the gpucast command.`);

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
