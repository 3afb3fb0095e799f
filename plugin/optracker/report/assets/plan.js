// The plan: a point for each way to run the job, and the recipe of the one that the reader picks.

function codeBlock(code) {
  const block = html("pre", { tabindex: 0 }, code);
  // MLflow's frame has no access to navigator.clipboard.
  const copy = ({ target }) => {
    getSelection().selectAllChildren(block);
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return [
    html("div", { class: "titled" }, html("h3", {}, "Code"), html("button", { id: "copy", class: "boxed", click: copy }, "Copy")),
    block,
  ];
}

function recipe(row) {
  return [
    html("h3", { class: "name" }, row.name),
    html("p", {}, `${row.timeAndCost}: ${row.recipe}.`, row.objection && html("b", { class: "alarm" }, ` (${row.objection})`)),
    hint(row.quote),
    ...codeBlock(row.code),
    html("h3", {}, `Step: ${figure(row.stepMs[1])} ms (80% range ${row.range})`),
    html("div", { class: "split" }, stepSplit(row)),
    ...(row.memory ? [
      html("h3", {}, `Memory: ${memoryUse(row)}`),
      html("div", { class: "gauge" }, gauge(row, row.capacityBytes)),
      memoryLegend(row),
    ] : [html("h3", {}, "Memory: unknown")]),
  ];
}

// Returns a function that draws the plot anew.
function startPlan(rows) {
  if (!rows.length) return () => {};
  let chosen = 0;
  const drawPlot = () => drawCostPlot(byId("plan-plot"), rows, chosen, choose, true);
  const lines = rows.filter((row) => !row.beaten).map((row, position) =>
    html("tr", { click: () => choose(position) },
      html("td", { class: "left words" },
        html("button", {}, html("span", { class: "number" }, `${position + 1}`), row.name),
        html("small", {}, row.recipe)),
      row.cells.map((cell) => html("td", {}, cell))));

  function choose(position) {
    chosen = position;
    remember({ plan: position });
    lines.forEach((line, index) => line.classList.toggle("chosen", index === position));
    byId("recipe").replaceChildren(...recipe(rows[position]));
    drawPlot();
  }

  byId("shortlist").tBodies[0].append(...lines);
  choose(rows[recalled("plan")] ? recalled("plan") : 0);
  return drawPlot;
}
