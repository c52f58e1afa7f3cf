// In print, each table shows up to MAX_PRINTED_ROWS rows, and its footer states the printed range.
const MAX_PRINTED_ROWS = 1000;
const PAPER_WIDTH = 900;
let pagedTables = [];

addEventListener("beforeprint", () => {
  const visibleTables = [...document.querySelectorAll("fleet-table")].filter((table) => table.api && table.checkVisibility());
  pagedTables = visibleTables.map(({ api }) => ({ api, ...api.page.info() }));
  for (const { api } of pagedTables) api.page.len(MAX_PRINTED_ROWS).draw();
  drawVisibleCharts(PAPER_WIDTH);
});

addEventListener("afterprint", () => {
  for (const { api, length, page } of pagedTables) api.page.len(length).page(page).draw(false);
  drawVisibleCharts();
});
