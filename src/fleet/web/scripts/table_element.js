// <fleet-table> contains a static preview until it is visible, and then passes its data to itables.
const loadItables = memoize(async () => {
  const itables = await import(await createScriptUrl(ITABLES));
  itables.default.type("fleet", VALUE_TYPE);
  return itables;
});

class FleetTable extends HTMLElement {
  // A table in a hidden view or a collapsed panel has zero size, so it is initialized on its first resize.
  #observer = new ResizeObserver(() => this.checkVisibility() && this.#initializeTable());

  connectedCallback() {
    this.#observer.observe(this);
  }

  #initializeTable = memoize(async () => {
    const { ITable } = await loadItables();
    const sheet = this.sheet ?? (await decompressBase64(this.dataset.sheet).json());
    const rows = this.rows ?? [...sheet.columns[0].values.keys()];
    const headings = sheet.columns.map((column) => createElement("th", {}, column.heading));
    const table = createElement("table", { className: "stacked", ariaLabel: sheet.title }, createElement("thead", {}, createElement("tr", {}, ...headings)));
    this.replaceChildren(table);
    this.api = new ITable(table, buildTableOptions(sheet, rows, () => this.api)).dt;
    this.querySelector("input[type=search]")?.setAttribute("aria-label", `Filter ${sheet.title}`);
    for (const paging of this.querySelectorAll("nav")) paging.ariaLabel = `Pages of ${sheet.title}`;
  });
}
customElements.define("fleet-table", FleetTable);
