// Numbers and names, for people.

const DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
export const NONE = "–";

/** Each step is a size and its unit. The unit suits `like`, so that an interval's ends share one. */
function inUnits(...steps) {
  return (value, like = value) => {
    const [size, unit] = steps.findLast(([least]) => least <= like) ?? steps[0];
    return `${DIGITS.format(value / size)}\u00a0${unit}`;
  };
}

export const plain = (value) => DIGITS.format(value);
export const whole = (value) => value.toLocaleString("en-US");
export const compact = (value) => (value < 1 ? plain(value) : COMPACT.format(value));
export const milliseconds = inUnits([1e-3, "µs"], [1, "ms"], [1e3, "s"]);
export const bytes = inUnits([1, "B"], [2 ** 10, "KiB"], [2 ** 20, "MiB"], [2 ** 30, "GiB"], [2 ** 40, "TiB"]);
export const watts = inUnits([1, "W"], [1e3, "kW"], [1e6, "MW"]);
export const boardWatts = inUnits([1, "W"]);
export const joules = inUnits([1e-6, "µJ"], [1e-3, "mJ"], [1, "J"], [1e3, "kJ"]);
export const dollars = (value) =>
  (value >= 1000 ? `$${whole(Math.round(value))}` : value >= 0.1 ? CENTS.format(value) : `$${plain(value)}`);

/** A share short of the whole never reads as 100%. */
export function percent(share, decimals = 1) {
  const text = (100 * share).toFixed(decimals);
  return `${share < 1 && Number(text) === 100 ? (100 - 10 ** -decimals).toFixed(decimals) : text}%`;
}

const withoutUnit = (text) => text.replace(/\u00a0.*/, "");

export const range = ({ value, low, high }, format) => `${withoutUnit(format(low, value))}–${format(high, value)}`;
export const outOf = (part, all, format) =>
  `${part < all / 100 ? format(part) : withoutUnit(format(part, all))} of ${format(all)}`;

export const orNone = (value, format) => ((value ?? null) === null ? NONE : format(value));

const SPELLINGS = new Map(
  "GPU GPUs KV TP PP EP CP TTFT TPOT SM MHz GiB GB Gbps USD FFN MTBF LoRA ZeRO RoPE W".split(" ")
    .map((word) => [word.toLowerCase(), word]),
);

/** `kv_cache` as "KV cache". A matrix's m, n and k stay as they are written. */
export function words(name) {
  const text = name.split("_").map((word) => SPELLINGS.get(word) ?? word).join(" ").replace("GB s", "GB/s");
  return text.length === 1 ? text : text.charAt(0).toUpperCase() + text.slice(1);
}

export const listed = (names, most = 3) =>
  new Intl.ListFormat("en-GB").format(names.length > most ? [...names.slice(0, most), `${names.length - most} more`] : names);
