// One GPU's memory over the step, and its peak, which opens down to the tensors.

const COURSE_LAYERS = [4, 0, 2, 1, 3]; // of MEMORY_PARTS, the steadiest at the bottom

function drawCourse(gpu, shared) {
  const container = byId("course");
  const moments = (shared[gpu.peak?.course] ?? []).map(([position, phase, label, isPeak, ...parts]) => {
    parts[4] += gpu.peak.floorBytes;
    return { position, phase: shared[phase], label: shared[label], isPeak, parts, bytes: sum(parts) };
  });
  container.replaceChildren();
  if (!moments.length) return;
  const peak = moments.find(({ isPeak }) => isPeak) ?? moments[0];
  const width = Math.max(container.clientWidth, 280);
  const [left, right, top, bottom] = [58, width - 4, 18, 196];
  const showsCapacity = gpu.capacityBytes < 1.5 * peak.bytes;
  const mostBytes = Math.max(peak.bytes, showsCapacity ? gpu.capacityBytes : 0);
  const x = (position) => left + position * (right - left);
  const y = (bytes) => bottom - (bytes / mostBytes) * (bottom - top);
  const endOf = (index) => moments[index + 1]?.position ?? 1;
  const [unitBytes, unit] = mostBytes >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"];
  const decade = 10 ** Math.floor(Math.log10(mostBytes / unitBytes / 5));
  const step = [1, 2, 5, 10].map((times) => times * decade * unitBytes).find((bytes) => 5 * bytes >= mostBytes);
  const ticks = [0, 1, 2, 3, 4, 5].map((count) => count * step).filter((bytes) => bytes <= mostBytes);

  const areas = COURSE_LAYERS.map((part, depth) => {
    const edge = moments.flatMap(({ position, parts }, index) => {
      const height = y(sum(COURSE_LAYERS.slice(0, depth + 1).map((each) => parts[each])));
      return [`${x(position)},${height}`, `${x(endOf(index))},${height}`];
    });
    const points = [`${x(moments[0].position)},${bottom}`, ...edge, `${right},${bottom}`].join(" ");
    return svg("polygon", { points, style: `fill: var(--${MEMORY_PARTS[part][1]})` });
  });
  const starts = moments.filter(({ phase }, index) => phase !== moments[index - 1]?.phase);
  const phases = starts.flatMap(({ phase, position }, index) => {
    const [from, to] = [x(position), x(starts[index + 1]?.position ?? 1)];
    return [
      svg("line", { class: "edge", x1: from, x2: from, y1: bottom, y2: bottom + 14 }),
      to - from > 6.5 * phase.length && svg("text", { x: (from + to) / 2, y: bottom + 14, "text-anchor": "middle" }, phase),
    ];
  });
  const cursor = svg("line", { class: "cursor", y1: top - 6, y2: bottom });
  const readout = html("p", { class: "hint readout" });
  let shown;
  const show = (moment) => {
    shown = moments.indexOf(moment);
    const middle = x((moment.position + endOf(shown)) / 2);
    filled(cursor, { x1: middle, x2: middle }, []);
    readout.replaceChildren(html("b", {}, `${moment === peak ? "Peak, " : ""}${size(moment.bytes)}`), `: ${moment.label}`);
  };
  const point = ({ clientX, currentTarget }) => {
    const at = clientX - currentTarget.getBoundingClientRect().left;
    show(moments.findLast(({ position }) => x(position) <= at) ?? moments[0]);
  };
  const keydown = ({ key }) => show(moments[shown + { ArrowLeft: -1, ArrowRight: 1 }[key]] ?? moments[shown]);
  const events = { pointermove: point, pointerdown: point, mouseleave: () => show(peak), keydown };
  container.append(
    svg("svg", { width, height: 232, role: "img", "aria-label": "Memory over the step", tabindex: 0, ...events },
      ticks.flatMap((bytes) => [
        svg("line", { class: "grid", x1: left, x2: right, y1: y(bytes), y2: y(bytes) }),
        svg("text", { "text-anchor": "end", x: left - 6, y: y(bytes) + 4 }, `${tick(bytes / unitBytes)} ${unit}`),
      ]),
      areas.reverse(), phases, cursor,
      showsCapacity && [
        svg("line", { class: "limit", x1: left, x2: right, y1: y(gpu.capacityBytes), y2: y(gpu.capacityBytes) }),
        svg("text", { class: "label", x: right, y: y(gpu.capacityBytes) - 5, "text-anchor": "end" }, `the GPU has ${size(gpu.capacityBytes)}`),
      ],
      svg("text", { x: (left + right) / 2, y: 228, "text-anchor": "middle" }, "the step's operators, in order")),
    readout);
  show(peak);
}

function drawHolders(gpu, shared) {
  const row = ([bytes, name, remark, inside], colour, open) => {
    const cells = [
      html("span", {}, breakable(name), remark && html("small", {}, breakable(remark))),
      html("b", {}, size(bytes)),
      stack([[colour, bytes]], sum(gpu.memory)),
    ];
    if (!inside.length) return html("div", { class: "held" }, cells);
    return html("details", { open: open ? "" : undefined },
      html("summary", { class: "held" }, cells), inside.map((each) => row(each, colour)));
  };
  byId("peak").textContent = gpu.peak?.sentence ?? "";
  const roles = (gpu.peak?.roles ?? []).map(({ title, part, bytes, holders }, rank) =>
    row([bytes, title, "", shared[holders]], MEMORY_PARTS[part][1], rank === 0));
  byId("holders").replaceChildren(...(roles.length ? [html("h3", {}, "Alive at the peak"), ...roles] : []));
}
