// The module tree and the operator table. Each returns a function that draws it for one GPU.

const PAGE_ROWS = 15;
const SIBLING_ROWS = 30;

function moduleTree(data) {
  const roots = [];
  for (const module of data.modules) {
    module.children = [];
    (data.modules[module.parent]?.children ?? roots).push(module);
  }
  // Open the costliest branches, as far as they fit on a screen or so.
  const open = new Set();
  let shown = roots.length;
  for (const module of data.modules) {
    const matters = module.total[0] >= data.gpus[0].deviceMs / 20 && shown + module.children.length <= 28;
    if (module.parent === null || (matters && open.has(data.modules[module.parent]))) {
      open.add(module);
      shown += module.children.length;
    }
  }
  const whole = new Set(); // the lists of siblings that are shown in full
  const idOf = (module) => `module-${data.modules.indexOf(module)}`;
  const indent = (depth) => `padding-left: calc(4px + ${depth} * var(--indent))`;

  function rows(module, depth, gpu) {
    const [forward, backward, total] = [module.forward[gpu], module.backward[gpu], module.total[gpu]];
    const toggle = () => {
      if (!open.delete(module)) open.add(module);
      draw(gpu);
    };
    const id = idOf(module);
    const name = module.children.length
      ? html("button", { id, class: "name", "aria-expanded": open.has(module), click: toggle }, module.name)
      : html("span", { id, class: "name", tabindex: -1 }, module.name);
    const kind = [module.copies > 1 && `${module.copies} \u00d7`, module.kind].filter(Boolean).join(" ");
    const rest = module.name === "(optimizer)" ? "optimizer" : "other";
    const parts = [["forward", forward], ["backward", backward], [rest, Math.max(total - forward - backward, 0)]];
    const row = html("tr", {},
      html("td", { class: "left words", style: indent(depth) },
        name, html("span", { class: "aside" }, kind)),
      [forward, backward].map((ms) => html("td", { class: "wide" }, ms ? figure(ms) : "")),
      html("td", {}, total ? figure(total) : ""),
      html("td", { class: "wide" }, percent(total / data.gpus[gpu].deviceMs)),
      html("td", { class: "bar wide" }, stack(parts, data.gpus[gpu].deviceMs)),
      html("td", {}, module.bytes[gpu] ? size(module.bytes[gpu]) : ""));
    return [row, ...(open.has(module) ? level(module.children, depth + 1, gpu) : [])];
  }

  function level(modules, depth, gpu) {
    const sorted = [...modules].sort((a, b) => b.total[gpu] - a.total[gpu]);
    const hidden = whole.has(modules) ? [] : sorted.splice(SIBLING_ROWS);
    const listed = sorted.flatMap((module) => rows(module, depth, gpu));
    if (!hidden.length) return listed;
    const showAll = () => {
      whole.add(modules);
      draw(gpu);
      byId(idOf(hidden[0])).focus();
    };
    const more = html("button", { class: "name aside", click: showAll }, `Show ${hidden.length} more`);
    return [...listed, html("tr", {}, html("td", { class: "left", colspan: 7, style: indent(depth) }, more))];
  }

  function draw(gpu) {
    keepingFocus(() => byId("modules").tBodies[0].replaceChildren(...level(roots, 0, gpu)));
  }
  return draw;
}

// Whether "0-3,7" or "0,2..30" holds the number.
function holds(numbers, number) {
  const stepped = numbers.match(/^(\d+),(\d+)\.\.(\d+)$/);
  if (stepped) {
    const [first, second, last] = stepped.slice(1).map(Number);
    return first <= number && number <= last && (number - first) % (second - first) === 0;
  }
  return numbers.split(",").some((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return first <= number && number <= last;
  });
}

// A folded path, and those of its members that a term could name: "blocks.[0-11]" is "blocks.2" too.
function spellings(path, term) {
  const numbers = [...new Set(term.match(/\d+/g))].slice(0, 4);
  return path.split(/\[([\d,.-]+)\]/).reduce((starts, piece, position) => {
    const ends = position % 2 ? [`[${piece}]`, ...numbers.filter((number) => holds(piece, Number(number)))] : [piece];
    return starts.flatMap((start) => ends.map((end) => start + end)).slice(0, 256);
  }, [""]);
}

function matches(row, term, kinds) {
  const [, rank] = term.match(/^finding:(\d+)$/) ?? [];
  if (rank) return Boolean(row.findings?.includes(Number(rank)));
  const shown = [row.name, row.phase, row.shapes, row.source, kinds[row.kinds], row.unmodelled ? "unmodelled" : ""];
  return [...shown, ...spellings(row.module, term)].some((words) => words.toLowerCase().includes(term));
}

function operatorColumns(data) {
  const words = (...children) => html("td", { class: "left words" }, children);
  const place = (row) => [data.kinds[row.kinds].split(" ")[0], row.phase, row.source].filter(Boolean).join(", ");
  const number = (text, detail) => html("td", {}, text, html("small", {}, detail));
  const columns = [
    {
      title: "Operator", detail: "shapes", text: true, value: (row) => row.name,
      cell: (row) => words(
        dot(row.phase), row.name,
        row.unmodelled && html("span", { class: "aside alarm" }, "unmodelled"),
        html("small", {}, row.shapes),
        html("small", { class: "narrow" }, breakable(`${row.module}, ${place(row)}`))),
    },
    {
      title: "Module", detail: "class, phase, line", text: true, wide: true, value: (row) => row.module,
      cell: (row) => words(...breakable(row.module), html("small", {}, breakable(place(row)))),
    },
    { title: "Calls", wide: true, value: (row) => row.calls, cell: (row) => number(row.calls.toLocaleString("en-US")) },
    {
      title: "Predicted", detail: "ms, share", value: (row, gpu) => row.ms[gpu],
      cell: (row, gpu) => number(figure(row.ms[gpu]), percent(row.ms[gpu] / data.gpus[gpu].deviceMs)),
    },
  ];
  if (data.operators.some((row) => "measuredMs" in row)) {
    columns.push({
      title: "Measured", detail: "ms", value: (row) => row.measuredMs ?? -1,
      cell: (row) => number("measuredMs" in row && figure(row.measuredMs)),
    });
  }
  return columns;
}

function operatorTable(data) {
  const columns = operatorColumns(data);
  const view = { gpu: 0, column: columns[3], descending: true, limit: PAGE_ROWS };
  const change = (changes) => draw(Object.assign(view, changes));
  const placed = (column, cell) => {
    cell.classList.toggle("wide", Boolean(column.wide));
    return cell;
  };
  const headers = columns.map((column) => {
    const sort = () => change({ column, descending: column === view.column ? !view.descending : !column.text });
    return placed(column, html("th", { class: column.text ? "left" : "" },
      html("button", { click: sort }, column.title), html("small", {}, column.detail ?? "\u00a0")));
  });
  byId("operators").tHead.append(html("tr", {}, headers));
  const search = byId("search");
  const searched = () => {
    remember({ search: search.value });
    change({ limit: PAGE_ROWS });
  };
  search.value = recalled("search") ?? "";
  search.addEventListener("input", searched);
  for (const link of document.querySelectorAll("[data-finding]")) {
    const term = `finding:${link.dataset.finding}`;
    link.hidden = !data.operators.some((row) => matches(row, term));
    link.addEventListener("click", () => {
      search.value = term;
      searched();
      search.scrollIntoView();
      search.focus({ preventScroll: true });
    });
  }
  byId("more").addEventListener("click", () => {
    const firstNew = view.limit;
    change({ limit: view.limit * 4 });
    filled(byId("operators").tBodies[0].rows[firstNew], { tabindex: -1 }, []).focus(); // the button may be gone
  });

  function draw({ gpu, column, descending, limit }) {
    const terms = search.value.toLowerCase().split(/\s+/);
    const found = data.operators.filter((row) => terms.every((term) => matches(row, term, data.kinds)));
    const order = column.text ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    found.sort((a, b) => order(column.value(a, gpu), column.value(b, gpu)) * (descending ? -1 : 1));
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[columns.indexOf(column)].setAttribute("aria-sort", descending ? "descending" : "ascending");
    byId("operators").tBodies[0].replaceChildren(
      ...found.slice(0, limit).map((row) => html("tr", {}, columns.map((each) => placed(each, each.cell(row, gpu))))));
    const totalMs = sum(found.map((row) => row.ms[gpu]));
    byId("operators-count").textContent =
      `Showing ${Math.min(limit, found.length)} of ${found.length} rows, which take ${figure(totalMs)} ms in all.`;
    byId("more").hidden = found.length <= limit;
  }
  return (gpu) => change({ gpu });
}
