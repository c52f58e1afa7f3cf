// Builds the itables options. Each row is only an index into the values and cells arrays of the columns.
const PAGE_LENGTH = innerWidth > 640 ? 15 : 5;
const MIN_ROWS_FOR_FILTER = 6;

// Missing values sort last in both directions, because they are not zero.
const collator = new Intl.Collator("en", { numeric: true });
const compareValues = (sign) => (a, b) => {
  if (a === "" || b === "") return (a === "") - (b === "");
  return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
};
const VALUE_TYPE = { order: { asc: compareValues(1), desc: compareValues(-1) } };

const buildColumnOptions = (column) => ({
  data: 0,
  type: "fleet",
  className: column.style,
  createdCell: (cell) => {
    cell.dataset.heading = column.heading;
    // JupyterLab opens links in a new tab only if they are present when it renders the output.
    if (!document.body.matches(".fleet")) for (const link of cell.querySelectorAll("a[href]")) link.target = "_blank";
  },
  render: (row, renderType) => {
    if (renderType === "display") return column.cells[row];
    if (renderType === "filter") return column.cells[row].replace(/<[^>]*>/g, "");
    return column.values[row] ?? "";
  },
});

const buildDownloadOptions = (sheet) => ({
  extend: "csvHtml5",
  bom: true,
  filename: sheet.title.toLowerCase().match(/\w+/g)?.join("-") ?? "table",
  titleAttr: "Download the rows that match, from every page",
  exportOptions: {
    orthogonal: "export",
    format: { header: (_, index) => sheet.columns[index].label, body: (value) => value },
  },
});

const createFacetFilter = (column, rows, getTableApi) => {
  const values = [...new Set(rows.map((row) => column.values[row]))].filter((value) => value !== null).sort(collator.compare);
  if (values.length < 2) return [];
  const name = column.heading.endsWith("?") ? "answer" : column.heading.toLowerCase();
  const options = values.map((value) => new Option(createElement("template", { innerHTML: column.cells[column.values.indexOf(value)] }).content.textContent));
  const select = createElement("select", { ariaLabel: `Filter by ${name}` }, new Option(`Any ${name}`), ...options);
  select.onchange = () => {
    const matchesSelection = (_, [row]) => !select.selectedIndex || column.values[row] === values[select.selectedIndex - 1];
    getTableApi().search.fixed(column.label, matchesSelection).draw();
  };
  return [select];
};

const buildTableOptions = (sheet, rows, getTableApi) => {
  const isLong = rows.length > PAGE_LENGTH * 1.5;
  const canFilter = rows.length >= MIN_ROWS_FOR_FILTER;
  const facets = sheet.columns.filter((column) => column.is_facet).flatMap((column) => createFacetFilter(column, rows, getTableApi));
  const filters = canFilter ? [createElement("div", { className: "facets" }, ...facets), "search"] : [];
  return {
    data_json: JSON.stringify(rows.map((row) => [row])),
    columns: sheet.columns.map(buildColumnOptions),
    order: [],
    autoWidth: false,
    paging: isLong,
    pageLength: PAGE_LENGTH,
    lengthMenu: [PAGE_LENGTH, 100, 1000],
    layout: {
      topStart: null,
      topEnd: [...filters, { buttons: [buildDownloadOptions(sheet)] }],
      bottomStart: canFilter ? "info" : null,
      bottomEnd: isLong ? ["pageLength", { paging: { firstLast: false, buttons: 5 } }] : null,
    },
    language: {
      search: "",
      searchPlaceholder: "Filter",
      lengthMenu: "_MENU_ a page",
      info: "Rows _START_ to _END_ of _TOTAL_",
      infoEmpty: "No rows",
      infoFiltered: "that match, out of _MAX_",
      zeroRecords: "No row matches.",
      aria: { paginate: { previous: "Previous page", next: "Next page" } },
    },
  };
};
