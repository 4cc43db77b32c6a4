export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

export const warning = (text) => element("p", { className: "note warning" }, text);

/** A line of small facts. Each is a string, or a list of children. */
export function figures(...facts) {
  const spans = facts.filter(Boolean).map((fact) => element("span", {}, ...[fact].flat()));
  return element("p", { className: "note figures" }, ...spans);
}

/** Keeps the end of the conversation in view through a change, unless the reader has scrolled away from it. */
export function following(change) {
  const box = byId("scroller");
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

export function showTurns(...turns) {
  byId("turns").append(...turns);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}
