// Makes elements. Strings only ever become text nodes, so no model's output can be markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(label, onClick) {
  const made = element("button", "", label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

// Writing the same text again would drop the reader's selection, and a screen reader would repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Not `disabled`, which would take the keyboard's focus away.
export function setEnabled(control, enabled) {
  control.setAttribute("aria-disabled", !enabled);
}

// Fills a <dl> from an object, leaving out what is null.
export function describe(list, facts) {
  const known = Object.entries(facts).filter(([, value]) => value != null);
  if (list.textContent === known.flat().join("")) return;
  const pair = ([term, value]) => element("div", "", element("dt", "", term), element("dd", "", value));
  list.replaceChildren(...known.map(pair));
}

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${(100 * share).toFixed(share < 0.1 ? 2 : 1)}%`;
}
