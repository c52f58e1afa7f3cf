// An element's data-to attribute holds a route. It becomes a link only if this page has that route.
const routes = new Set([...document.querySelectorAll(".view:not(#detail)")].map((view) => view.id));

const formatHash = (route) => `#${encodeURI(route).replace(/[#()']/g, (symbol) => `%${symbol.charCodeAt(0).toString(16)}`)}`;

const navigateToRoute = (route) => {
  if (routes.has(route)) location.hash = formatHash(route);
  return routes.has(route);
};

const resolveLinks = () => {
  for (const link of document.querySelectorAll("a[data-to]:not([href^='#'])")) {
    if (routes.has(link.dataset.to)) link.href = formatHash(link.dataset.to);
  }
};

// An href to a notebook heading is only the fallback for when the router does not run.
for (const link of document.querySelectorAll("a[data-to][href^='#']")) link.removeAttribute("href");

addEventListener("click", ({ target }) => target.matches?.("span[data-to]") && navigateToRoute(target.dataset.to));

if (details.addresses) {
  decompressBase64(details.addresses).json().then((detailRoutes) => {
    for (const route of detailRoutes) routes.add(route);
    resolveLinks();
    new MutationObserver(resolveLinks).observe(document.querySelector("main"), { childList: true, subtree: true });
  });
}
