// The operators under one GPU's limits: as measured on the GPU that ran the trace, else as predicted.

const LISTED_POINTS = 6;

function rooflinePoints(operators, gpu, position) {
  const figures = (row) => gpu.measured
    ? [row.measuredMs, ...(row.measuredWork ?? [])]
    : [row.ms[position], row.flops?.[position], row.bytes?.[position]];
  return operators
    .map((row) => [row, ...figures(row)])
    .filter(([, ms, flops, bytes]) => flops > 0 && bytes > 0 && ms > gpu.deviceMs / 5000)
    .map(([row, ms, flops, bytes]) =>
      ({ row, ms, intensity: flops / bytes, rate: (flops / ms) * 1000, bandwidth: (bytes / ms) * 1000 }))
    .sort((a, b) => b.ms - a.ms)
    .slice(0, 300);
}

function pointTable(points) {
  const cells = (tag, texts) => html("tr", {}, texts.map((words) => html(tag, {}, words)));
  return html("table", { class: "plain" },
    html("thead", {}, cells("th", ["Operator", "ms", "Compute", "Memory"])),
    html("tbody", {}, points.map(({ row, ms, rate, bandwidth }, rank) => cells("td", [
      [`${rank + 1}. ${row.name}`, html("small", {}, row.module)],
      figure(ms), ...[withPrefix(rate, "FLOP/s"), withPrefix(bandwidth, "B/s")].map((words) => words.replace(" ", "\u00a0")),
    ]))));
}

function drawRoofline(operators, gpu, position) {
  const container = byId("roofline");
  byId("roofline-basis").textContent = `${gpu.measured ? "Measured on" : "Predicted for"} ${gpu.name}.`;
  const points = rooflinePoints(operators, gpu, position);
  if (!points.length || !gpu.peakFlops) {
    container.replaceChildren(hint(
      "Nothing to plot: it takes shapes, the intensity and rates metrics, and operators above the threshold."));
    return;
  }
  const ridge = gpu.peakFlops / gpu.peakBytes;
  const intensities = [ridge / 4, ridge * 4, ...points.map((point) => point.intensity)];
  const rates = [gpu.peakFlops, Math.min(...intensities) * gpu.peakBytes / 2, ...points.map((point) => point.rate)];
  const { root, x, y, right } = plot(container, 300,
    { values: intensities, title: "FLOPs per byte", format: tick, padding: 2 },
    { values: rates, title: "FLOP/s", format: (value) => withPrefix(value, ""), padding: 2.5 });
  const roof = [[x.low, x.low * gpu.peakBytes], [ridge, gpu.peakFlops], [x.high, gpu.peakFlops]];
  const isAbove = ({ rate, bandwidth }) => rate > gpu.peakFlops || bandwidth > gpu.peakBytes;
  root.append(
    svg("polyline", { class: "roof", points: roof.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }),
    svg("text", { class: "label", x: right, y: y(gpu.peakFlops) - 7, "text-anchor": "end" },
      `${withPrefix(gpu.peakBytes, "B/s")}, ${withPrefix(gpu.peakFlops, "FLOP/s")}`),
    ...points.map((point) =>
      svg("circle", {
        class: `operator ${isAbove(point) ? "above" : ""}`, style: `color: var(--${point.row.phase})`,
        cx: x(point.intensity), cy: y(point.rate), r: 2.5 + 8 * Math.sqrt(point.ms / points[0].ms),
      }, svg("title", {},
        `${point.row.name} in ${point.row.module}\n${figure(point.ms)} ms, ${withPrefix(point.rate, "FLOP/s")}`))),
  );
  const listed = points.slice(0, LISTED_POINTS);
  root.append(...listed.map(({ intensity, rate }, rank) =>
    svg("text", { class: "rank", x: x(intensity), y: y(rate) + 4 }, `${rank + 1}`)));
  const phases = ["forward", "backward", "optimizer", "other"].filter((phase) =>
    points.some((point) => point.row.phase === phase));
  container.append(legend(phases.map((phase) => [phase, phase])), pointTable(listed));
  if (points.some(isAbove)) {
    container.append(hint("Hollow dots pass the roof, as an operator can whose tensors stay in the cache, "
      + "which runs in a faster number format than most of the step, or whose algorithm saves FLOPs."));
  }
}
