// Scatter plots on logarithmic axes, and that of cost against time.

const MARGIN = { top: 10, right: 14, bottom: 38, left: 70 };

// A scale over `values` onto the pixels `from` to `to`, with round ticks.
function logScale(values, from, to, padding) {
  const low = Math.log10(Math.min(...values) / padding);
  const high = Math.log10(Math.max(...values) * padding);
  const scale = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const room = Math.abs(to - from) / (high - low); // pixels per decade
  const steps = room > 600 ? [1, 1.5, 2, 3, 4, 5, 6, 8] : room > 250 ? [1, 2, 3, 5] : room > 130 ? [1, 2, 5] : [1];
  scale.ticks = [];
  for (let power = Math.floor(low); power <= high; power += Math.ceil(30 / room)) {
    scale.ticks.push(...steps.map((step) => step * 10 ** power));
  }
  [scale.low, scale.high] = [10 ** low, 10 ** high];
  scale.ticks = scale.ticks.filter((value) => scale.low <= value && value <= scale.high);
  return scale;
}

// An empty plot in `container`. Each axis has `values`, a `title` and a `format` for its ticks.
function plot(container, height, xAxis, yAxis) {
  const width = Math.max(container.clientWidth, 280);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const x = logScale(xAxis.values, left, right, xAxis.padding);
  const y = logScale(yAxis.values, bottom, top, yAxis.padding);
  const middle = { "text-anchor": "middle" };
  const root = svg("svg", { width, height, role: "group", "aria-label": `${yAxis.title} against ${xAxis.title}` },
    x.ticks.flatMap((value) => [
      svg("line", { class: "grid", x1: x(value), x2: x(value), y1: top, y2: bottom }),
      svg("text", { ...middle, x: x(value), y: bottom + 15 }, xAxis.format(value)),
    ]),
    y.ticks.flatMap((value) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { "text-anchor": "end", x: left - 6, y: y(value) + 4 }, yAxis.format(value)),
    ]),
    svg("text", { ...middle, x: (left + right) / 2, y: height - 4 }, xAxis.title),
    svg("text", { ...middle, transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)` }, yAxis.title),
  );
  container.replaceChildren(root);
  return { root, x, y, left, right, top, bottom };
}

// The first spot beside a point where a label covers nothing that is `taken`; it is then taken too.
function freeSpot(cx, cy, width, taken, frame) {
  const spots = [0, -13, 13, -26, 26].flatMap((dy) => [cx + 11, cx - 11 - width].map((x) => ({ x, y: cy + dy, width })));
  const inside = spots.filter((spot) => spot.x >= frame.left && spot.x + width <= frame.right + MARGIN.right);
  const covers = (a, b) => Math.abs(a.y - b.y) < 12 && a.x < b.x + b.width && b.x < a.x + a.width;
  const spot = inside.find((candidate) => !taken.some((other) => covers(candidate, other)));
  if (spot) taken.push(spot);
  return spot;
}

// `runs` have `hours` and `usd`, each as low, middle and high. One that is `beaten` stays in the background.
// Points that are `numbered` lie too close for names, so only the chosen one has its name.
function drawCostPlot(container, runs, chosenAt, choose, numbered = false) {
  const priced = runs.filter((run) => run.usd && run.usd[0] > 0);
  if (!priced.length) {
    container.replaceChildren(hint("None of these GPUs has a price. The prices setting gives them one."));
    return;
  }
  const chosen = runs[chosenAt];
  const longest = Math.max(...priced.map((run) => run.hours[1]));
  const [perHour, unit] = [[1 / 24, "days"], [1, "hours"], [60, "minutes"]]
    .find(([factor]) => longest * factor >= 3) ?? [3600, "seconds"];
  const times = (run) => run.hours.map((hours) => hours * perHour);
  keepingFocus(() => {
    const frame = plot(container, window.innerWidth < 1120 ? 260 : 340,
      { values: priced.flatMap(times), title: `run, ${unit}`, format: tick, padding: 1.15 },
      { values: priced.flatMap((run) => run.usd), title: "cost, $", format: tick, padding: 1.1 });
    const marks = new Map(priced.map((run) => {
      const position = runs.indexOf(run);
      const [[x1, cx, x2], [y1, cy, y2]] = [times(run).map(frame.x), run.usd.map(frame.y)];
      const name = run.fits === false ? `${run.name} (does not fit)` : run.name;
      const kinds = ["point", run.fits === false && "alarm", run.beaten && "beaten", run === chosen && "chosen"];
      const hasNumber = numbered && !run.beaten;
      const group = svg("g", {
        id: `${container.id}-${position}`, class: kinds.filter(Boolean).join(" "), role: "button", tabindex: 0,
        click: () => choose(position),
        keydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), choose(position)),
      },
        svg("title", {}, `${name}: ${run.timeAndCost}`),
        svg("line", { x1, y1, x2, y2 }),
        svg("circle", { cx, cy, r: hasNumber ? 7.5 : run === chosen ? 6 : 4.5 }),
        hasNumber && svg("text", { class: "rank", x: cx, y: cy + 3.5 }, `${position + 1}`));
      return [run, { group, name, cx, cy }];
    }));
    const layer = (beaten) => priced.filter((run) => Boolean(run.beaten) === beaten).map((run) => marks.get(run).group);
    frame.root.append(...layer(true), ...layer(false));
    const taken = [...marks].filter(([run]) => !run.beaten).map(([, { cx, cy }]) => ({ x: cx - 5, y: cy, width: 10 }));
    for (const run of new Set([chosen, ...(numbered ? [] : priced)])) {
      if (marks.has(run)) addLabel(marks.get(run), taken, frame);
    }
  });
  const unpriced = new Set(runs.filter((run) => !run.usd).map((run) => run.name));
  if (unpriced.size) container.append(hint(`No price: ${[...unpriced].join(", ")}.`));
}

function addLabel({ group, name, cx, cy }, taken, frame) {
  const label = group.appendChild(svg("text", { class: "label" }, name));
  const spot = freeSpot(cx, cy, label.getComputedTextLength(), taken, frame);
  if (!spot) return label.remove(); // the point's tooltip still names it
  filled(label, { x: spot.x, y: spot.y + 4 }, []);
  // A label that had to move up or down is tied to its point.
  const x2 = spot.x > cx ? spot.x - 1 : spot.x + spot.width + 1;
  if (spot.y !== cy) group.prepend(svg("line", { class: "leader", x1: cx, y1: cy, x2, y2: spot.y }));
}
