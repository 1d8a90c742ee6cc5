// Numbers and messages as the page words them.

export const count = (number) => number.toLocaleString("en");
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const share = (part, whole) => (whole ? `${Math.floor((100 * part) / whole)}%` : "–");
export const size = (n) => (n < 2 ** 30 ? `${(n / 2 ** 20).toFixed(1)} MiB` : `${(n / 2 ** 30).toFixed(2)} GiB`);

// The server's messages begin in lower case. A field's name stays so.
export const sentence = (text) =>
  text.replace(/^(the|this|there|an?) /, (word) => word[0].toUpperCase() + word.slice(1));

export function titleFrom(text) {
  const characters = Array.from(text.trim().slice(0, 400).replace(/\s+/g, " "));
  return characters.slice(0, 60).join("") + (characters.length > 60 ? "…" : "");
}
