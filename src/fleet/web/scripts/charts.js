// Renders each chart when it becomes visible, and again when its width or the colour scheme changes.
const figures = [...document.querySelectorAll("figure:has(.chart)")];

const loadPlotly = memoize(async () => {
  const src = await createScriptUrl(PLOTLY);
  await new Promise((onload) => document.head.append(createElement("script", { src, onload })));
});

const handlePointClick = ({ points: [point] }) => {
  const route = point.data.meta?.leads_to?.[point.pointNumber];
  // Returning false also stops a treemap from zooming.
  return !(route && navigateToRoute(route));
};

const drawChart = (figure, width) => {
  const { data, layout } = JSON.parse(figure.querySelector("script").textContent);
  const chart = figure.querySelector(".chart");
  layout.width = width ?? chart.clientWidth;
  if (layout.meta?.half !== undefined) fitChart(figure, data, layout, width === undefined);
  const isNew = !chart.layout;
  Plotly.react(chart, data, layout, { displayModeBar: false });
  if (isNew) chart.on(data[0]?.type === "treemap" ? "plotly_treemapclick" : "plotly_click", handlePointClick);
};

const drawVisibleCharts = (width) => {
  for (const figure of window.Plotly ? figures : []) if (figure.checkVisibility()) drawChart(figure, width);
};

const chartObserver = new ResizeObserver(async (entries) => {
  for (const { target: chart } of entries) {
    if (!chart.clientWidth || chart.clientWidth === chart.layout?.width || matchMedia("print").matches) continue;
    await loadPlotly();
    if (chart.clientWidth) drawChart(chart.parentElement);
  }
});
for (const figure of figures) chartObserver.observe(figure.querySelector(".chart"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawVisibleCharts());
