// How the parts of the page tell one another of a change.

const listeners = {};

export function on(name, listener) {
  (listeners[name] ??= []).push(listener);
}

export function emit(name, ...details) {
  for (const listener of listeners[name] ?? []) listener(...details);
}
