// Ties the parts to the GPU that the reader picks.

function start(data) {
  const picker = byId("gpu");
  const gpuRows = document.querySelectorAll("#gpus tr[data-gpu]");
  const drawModules = moduleTree(data);
  const drawOperators = operatorTable(data);
  const drawPlan = startPlan(data.plan);

  function drawPlots() {
    const position = picker.selectedIndex;
    drawCostPlot(byId("cost-plot"), data.gpus, position, choose);
    drawCourse(data.gpus[position], data.peaks);
    drawRoofline(data.operators, data.gpus[position], position);
  }

  function choose(position) {
    const gpu = data.gpus[position];
    const unfit = gpu.fits === false;
    picker.selectedIndex = position;
    remember({ gpu: position });
    gpuRows.forEach((row, index) => row.classList.toggle("chosen", index === position));
    byId("picked").textContent =
      `predicted step ${figure(gpu.stepMs[1])} ms (80% range ${gpu.range})${unfit ? "; does not fit" : ""}`;
    byId("picked").classList.toggle("alarm", unfit);
    byId("split").replaceChildren(...stepSplit(gpu));
    drawModules(position);
    drawOperators(position);
    drawMemory(data.gpus, gpu);
    drawHolders(gpu, data.peaks);
    drawPlots();
  }

  picker.append(...data.gpus.map((gpu) => html("option", {}, gpu.name)));
  picker.addEventListener("change", () => choose(picker.selectedIndex));
  gpuRows.forEach((row, position) => row.addEventListener("click", () => choose(position)));
  for (const draw of [drawPlots, drawPlan]) window.addEventListener("resize", draw);
  byId("modules-note").textContent = data.modulesNote;
  byId("operators-note").textContent = data.operatorsNote;
  drawStepBars(data.gpus);
  choose(data.gpus[recalled("gpu")] ? recalled("gpu") : 0);
}

start(JSON.parse(byId("data").textContent));
