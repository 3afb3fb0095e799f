// Elements and figures. Strings only ever become text nodes, so a user's names cannot be markup.

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Redraws, and hands the keyboard's focus to the new element with the old one's id.
function keepingFocus(redraw) {
  const { id } = document.activeElement ?? {};
  redraw();
  if (id && document.activeElement?.id !== id) byId(id)?.focus({ preventScroll: true });
}

// What the reader picked stays in the history's entry, so Back finds it. MLflow's frame has no storage.
const recalled = (key) => history.state?.[key];

function remember(changes) {
  try {
    history.replaceState({ ...history.state, ...changes }, "");
  } catch {
    // Safari limits how often a page may do this.
  }
}

const hint = (words) => html("p", { class: "hint" }, words);
const breakable = (path) =>
  path.replace(/\.(?![./]|py:)/g, "\n.").replaceAll("/", "/\n").split("\n").flatMap((part) => [html("wbr"), part]);
const dot = (colour) => html("i", { class: "dot", style: `background: var(--${colour})` });

function figure(value, digits = 3) {
  if (value === 0) return "0";
  const decimals = digits - 1 - Math.floor(Math.log10(Number(value.toPrecision(digits))));
  const places = Math.min(Math.max(decimals, 0), 8);
  return value.toLocaleString("en-US", { minimumFractionDigits: places, maximumFractionDigits: places });
}

function percent(share) {
  if (!(share > 0)) return "0%";
  if (share < 0.001) return "<0.1%";
  return `${(share * 100).toFixed(share < 0.0995 ? 1 : 0)}%`;
}

// For an axis: no trailing zeros.
const tick = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });

function withPrefix(value, unit) {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 5);
  return `${tick(value / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`.trim();
}

function size(bytes) {
  const power = [3, 2, 1].find((each) => bytes >= 1024 ** each);
  return power ? `${figure(bytes / 1024 ** power)} ${"KMG"[power - 1]}iB` : `${bytes} B`;
}
