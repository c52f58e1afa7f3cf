// Adapts a fleet chart to the page's width and colours, and moves its legend and axis title into HTML that can wrap.
const GLYPHS = { "triangle-down": "▼", diamond: "◆", "line-ns": "┃" };

// Keeps the start of a title, and both ends of other labels. Never splits an entity such as &amp;.
const truncateLabel = (label, length, keepsEnd = !label.endsWith(")")) => {
  const characters = label.match(/&#?\w+;|./gsu) ?? [];
  if (characters.length <= length + 1) return label;
  const head = keepsEnd ? Math.floor(length / 2) : length;
  return [...characters.slice(0, head), "…", ...characters.slice(characters.length - (length - head))].join("");
};

const stripHtml = (label) => new DOMParser().parseFromString(label, "text/html").body.textContent;

// Moves each row's label and note above its bar, so that they take no width in a narrow chart.
const moveLabelsAboveBars = (notes, layout) => {
  const { ticktext, tickvals } = layout.yaxis;
  const characters = Math.floor(layout.width / (0.54 * layout.font.size));
  const buildAnnotation = (y) => ({ xref: "paper", y, yshift: 15, showarrow: false, borderpad: 0 });
  layout.annotations = tickvals.flatMap((y, row) => {
    const note = truncateLabel(notes.text[row], Math.floor(characters / 2));
    return [
      { ...buildAnnotation(y), x: 0, xanchor: "left", text: truncateLabel(ticktext[row], characters - note.length) },
      { ...buildAnnotation(y), x: 1, xanchor: "right", text: note },
    ];
  });
  notes.visible = layout.yaxis.showticklabels = false;
  layout.height += 14 * tickvals.length;
  layout.bargap = 0.65;
  layout.margin = { ...layout.margin, l: 4, r: 12, t: 16 };
};

const createLegendEntry = (trace) => {
  const symbol = createElement("i", { ariaHidden: "true" }, GLYPHS[trace.marker?.symbol] ?? (trace.mode?.includes("markers") ? "●" : "■"));
  symbol.style.color = trace.fillcolor ?? trace.marker?.color ?? trace.line?.color;
  return createElement("span", {}, symbol, stripHtml(trace.name));
};

// Returns the minimum column width, in characters, at which no id overlaps an adjacent id or the chart's edge.
const measureColumnWidth = (data, columns) => {
  const ids = data.flatMap(({ x, y, text }) => text.map((label, index) => ({ x: x[index], y: y[index], half: stripHtml(label).length / 2 })));
  let characters = 0;
  for (const id of ids) {
    characters = Math.max(characters, id.half / (Math.min(id.x, columns - 1 - id.x) + 0.5));
    for (const other of ids.filter(({ x, y }) => x > id.x && Math.abs(y - id.y) < 0.7)) {
      characters = Math.max(characters, (id.half + other.half + 1) / (other.x - id.x));
    }
  }
  return characters;
};

// If canScroll, widens the graph until every label fits. Otherwise (in print), truncates labels to the column width.
const fitGraph = (figure, data, layout, canScroll) => {
  const { columns } = layout.meta;
  const characterWidth = 0.54 * layout.font.size;
  if (!canScroll) {
    const characters = Math.max(3, Math.floor(layout.width / columns / characterWidth) - 1);
    for (const trace of data) trace.text = trace.customdata.map((label) => truncateLabel(label, characters, false));
    return;
  }
  for (const trace of data) trace.text = trace.customdata;
  const requiredWidth = Math.ceil(columns * measureColumnWidth(data, columns) * characterWidth) + layout.margin.l + layout.margin.r;
  const chart = figure.querySelector(".chart");
  chart.classList.toggle("wide", requiredWidth > layout.width);
  if (requiredWidth <= layout.width) return chart.removeAttribute("tabindex");
  chart.tabIndex = 0;
  layout.width = requiredWidth;
  figure.querySelector(".axis").textContent = "Scroll sideways for the rest.";
};

const fitChart = (figure, data, layout, canScroll) => {
  const legendTraces = layout.showlegend ? data.filter((trace) => trace.name && trace.showlegend !== false) : [];
  figure.querySelector(".keys").replaceChildren(...legendTraces.map(createLegendEntry));
  layout.showlegend = false;
  layout.height -= layout.margin.t - 10;
  layout.margin.t = 10;
  figure.querySelector(".axis").textContent = stripHtml(layout.xaxis.title?.text ?? "");
  layout.height -= layout.xaxis.title ? 20 : 0;
  delete layout.xaxis.title;

  const { color, backgroundColor } = getComputedStyle(figure);
  const isNarrow = layout.width < 480;
  layout.font = { ...layout.font, color, size: isNarrow ? 10 : 12 };
  layout.hoverlabel = { bgcolor: backgroundColor, bordercolor: color, font: { color }, align: "left" };
  layout.xaxis.nticks = Math.floor(layout.width / 90) + 1;
  const notes = data.find((trace) => trace.mode === "text");
  const isCrowded = isNarrow || layout.margin.r > layout.width / 4;
  if (isCrowded && notes && layout.yaxis.ticktext) moveLabelsAboveBars(notes, layout);
  else layout.yaxis.ticktext &&= layout.yaxis.ticktext.map((label) => truncateLabel(label, Math.floor(layout.width / 15)));
  if (layout.meta.columns) fitGraph(figure, data, layout, canScroll);
};
