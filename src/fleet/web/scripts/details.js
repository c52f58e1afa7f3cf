// Renders the detail page of an owner, stage, file, API, cluster or commit: its attributes and its rows of each table.
const details = JSON.parse(document.getElementById("details").textContent);
const pageLoaders = Object.fromEntries(Object.entries(details.kinds ?? {}).map(([kind, payload]) => [kind, memoize(() => decompressBase64(payload).json())]));

const findRowIndices = (route, keys) => [...keys.keys()].filter((row) => keys[row] === route);

const renderAttributes = (columns, row) => {
  const facts = columns.filter((column) => column.cells[row]);
  const pairs = facts.flatMap((column) => [createElement("dt", {}, column.heading), createElement("dd", { innerHTML: column.cells[row] })]);
  return createElement("div", { className: "panel" }, createElement("dl", { className: "facts" }, ...pairs));
};

const renderTable = ({ sheet, keys }, route) => {
  const rows = findRowIndices(route, keys);
  if (!rows.length) return [];
  const heading = createElement("h3", {}, sheet.title, " ", createElement("span", { className: "faint" }, rows.length.toLocaleString("en")));
  return [createElement("section", { className: "panel table" }, heading, createElement("fleet-table", { sheet, rows }))];
};

const renderDetailPage = async (requestedRoute) => {
  const [kind] = requestedRoute.split("/");
  const page = Object.hasOwn(pageLoaders, kind) ? await pageLoaders[kind]() : undefined;
  // As in git, an unambiguous prefix of a hash identifies a commit.
  const matches = /^commit\/\w{4,}$/.test(requestedRoute) ? page?.facts.keys.filter((key) => key.startsWith(requestedRoute.toLowerCase())) : [];
  const route = matches?.length === 1 ? matches[0] : requestedRoute;
  const row = page?.facts.keys.indexOf(route) ?? -1;
  if (row < 0) return [createElement("h2", { tabIndex: -1 }, `This report has nothing at ${route}`)];
  const heading = createElement("h2", { tabIndex: -1 }, createElement("span", { className: "kind" }, `${kind === "api" ? "API" : kind} `), createElement("span", { innerHTML: page.titles[row] }));
  return [heading, renderAttributes(page.facts.sheet.columns, row), ...page.tables.flatMap((table) => renderTable(table, route))];
};
