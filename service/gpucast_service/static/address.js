// The query lives after the #, so it is shared with the link and never reaches a server's log.

/** `values` is null where the address names a view and no more. */
export function readAddress(hash = location.hash) {
  const [, view, query] = hash.match(/^#?([^?]*)(?:\?(.*))?$/s);
  return { view, values: query === undefined ? null : Object.fromEntries(new URLSearchParams(query)) };
}

export function addressOf(view, values) {
  const given = Object.entries(values).filter(([, value]) => (value ?? "") !== "");
  return `#${view}?${new URLSearchParams(given)}`.replace(/%2F|%2C/g, decodeURIComponent);
}

/** The present address, with some values changed. */
export function addressWith(changes) {
  const { view, values } = readAddress();
  return addressOf(view, { ...values, ...changes });
}

export function replaceAddress(address) {
  history.replaceState(null, "", address);
}
