// Stacked bars: the step and the memory.

const MEMORY_PARTS = [
  ["weights", "forward"],
  ["gradients", "backward"],
  ["optimizer state", "optimizer"],
  ["activations", "data"],
  ["context, workspaces, slack", "other"],
  ["not split", "host"],
];

// `parts` are [colour, amount] pairs, and `whole` fills the width.
function stack(parts, whole, ...extras) {
  const pieces = parts.map(([colour, amount]) =>
    html("i", { style: `width: ${(100 * amount) / whole || 0}%; background: var(--${colour})` }));
  return html("div", { class: "stack" }, pieces, extras);
}

function legend(entries) {
  return html("div", { class: "legend" }, entries.map(([colour, name, value, aside]) =>
    html("span", {}, dot(colour), name, value && html("b", {}, value),
      aside && html("span", { class: "aside" }, aside))));
}

function drawStepBars(gpus) {
  const longest = Math.max(...gpus.map((gpu) => gpu.stepMs[2]));
  document.querySelectorAll("#gpus td.bar").forEach((cell, position) => {
    const [low, , high] = gpus[position].stepMs.map((ms) => (100 * ms) / longest);
    const whisker = html("span", { class: "whisker", style: `left: ${low}%; width: ${high - low}%` });
    cell.replaceChildren(stack(Object.entries(gpus[position].split), longest, whisker));
  });
}

function stepSplit(gpu) {
  const stepMs = gpu.stepMs[1];
  const parts = Object.entries(gpu.split).filter(([, ms]) => ms > 0);
  return [
    stack(parts, stepMs),
    legend(parts.map(([part, ms]) => [part, part.replace("_", " "), `${figure(ms)} ms`, percent(ms / stepMs)])),
    ...gpu.remarks.map((words) => html("p", { class: "remark" }, words)),
  ];
}

// A profile's total hides some parts, which are then null. Only such a trace has a part that is not split.
const memoryLegend = (gpu) =>
  legend(MEMORY_PARTS.flatMap(([name, colour], position) => {
    const bytes = gpu.memory[position];
    return bytes === null || (!bytes && name === "not split") ? [] : [[colour, name, size(bytes)]];
  }));

// A bar on a scale of `wholeBytes`, over a track as long as the GPU's memory. What is beyond is struck out.
function gauge(gpu, wholeBytes) {
  const share = (bytes) => `${(100 * bytes) / wholeBytes}%`;
  const excess = sum(gpu.memory) - gpu.capacityBytes;
  return stack(gpu.memory.map((bytes, position) => [MEMORY_PARTS[position][1], bytes]), wholeBytes,
    html("span", { class: "capacity", style: `width: ${share(gpu.capacityBytes)}` }),
    excess > 0 && html("span", { class: "excess", style: `left: ${share(gpu.capacityBytes)}; width: ${share(excess)}` }));
}

const memoryUse = (gpu) => `${gpuUse(gpu)}${gpu.hostNeed ? `; offload needs ${gpu.hostNeed}` : ""}`;

function gpuUse(gpu) {
  const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
  const use = `${gib(sum(gpu.memory))} of ${gib(gpu.capacityBytes)} GiB`;
  if (gpu.fullAtStep) return `${use}, ${gpu.fits === false ? "" : "may be "}full near step ${gpu.fullAtStep.toLocaleString("en-US")}`;
  if (gpu.nearLimit) return `${use}, may not fit`;
  if (gpu.fits !== true && gpu.fits !== false) return `${use}, fit unknown`;
  if (!gpu.fits && sum(gpu.memory) <= gpu.capacityBytes) return use;
  return gpu.fits ? `${use}${gpu.tight ? ", tight" : ""}` : `${use}, ${gib(sum(gpu.memory) - gpu.capacityBytes)} too much`;
}

function drawMemory(gpus, chosen) {
  if (!chosen.memory) {
    byId("memory").replaceChildren(hint(
      "Unknown: this trace does not record its tensors' lifetimes. The callback and dry runs do."));
    return;
  }
  const known = gpus.filter((gpu) => gpu.memory);
  const wholeBytes = Math.max(...known.flatMap((gpu) => [gpu.capacityBytes, sum(gpu.memory)]));
  const gauges = known.map((gpu) =>
    html("div", { class: `gauge ${gpu === chosen ? "chosen" : ""} ${gpu.fits === false ? "alarm" : ""}` },
      html("span", {}, gpu.name), html("span", {}, memoryUse(gpu)), gauge(gpu, wholeBytes)));
  byId("memory").replaceChildren(memoryLegend(chosen), html("h3", {}, "The peak on each GPU"),
    hint("The outline is that GPU's memory, and what does not fit is struck out."), ...gauges);
}
