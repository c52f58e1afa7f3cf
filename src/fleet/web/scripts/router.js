// Shows the view for the current route. Views stay in the DOM, so Back restores their state.
const views = [...document.querySelectorAll(".tabbed .view")];
const reportTitle = document.title;
const scrollOffsets = new Map();
const detailPageCache = new Map();
let currentRoute;

const readRoute = () => {
  try {
    return decodeURIComponent(location.hash.slice(1)) || views[0].id;
  } catch {
    return location.hash.slice(1);
  }
};

const findView = async (route) => {
  const staticView = views.slice(0, -1).find((view) => view.id === route);
  if (staticView) return staticView;
  if (!detailPageCache.has(route)) detailPageCache.set(route, await renderDetailPage(route));
  if (route === readRoute()) views.at(-1).replaceChildren(...detailPageCache.get(route));
  return views.at(-1);
};

const updateView = async () => {
  const route = readRoute();
  const view = await findView(route);
  if (route !== readRoute()) return;
  for (const other of views) other.classList.toggle("current", other === view);
  for (const tab of document.querySelectorAll(".views a")) tab.ariaCurrent = decodeURI(tab.hash) === `#${view.id}` ? "page" : null;
  for (const arrow of document.querySelectorAll(".weeks a[href*='#']")) {
    arrow.hash = [...arrow.hash.split("/", 2), ...(view === views[0] ? [] : [location.hash.slice(1)])].join("/");
  }
  const heading = view.querySelector("h2");
  document.title = view === views[0] ? reportTitle : `${heading.lastChild.textContent} · ${reportTitle}`;
  if (currentRoute) heading.focus({ preventScroll: true });
  // history.state is set once an entry has been shown, so a non-null state means Back or Forward navigation.
  scrollTo(0, history.state ? (scrollOffsets.get(route) ?? 0) : 0);
  history.replaceState("shown", "");
  currentRoute = route;
};

if (views.length) {
  history.scrollRestoration = "manual";
  addEventListener("scroll", () => currentRoute === readRoute() && scrollOffsets.set(currentRoute, scrollY));
  addEventListener("hashchange", updateView);
  updateView();
}
