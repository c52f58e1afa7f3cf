// A report cannot link to later reports, so it links to #before/DATE/ROUTE or #after/DATE/ROUTE, which the index resolves.
{
  const [direction, date, ...route] = location.hash.slice(1).split("/");
  const newestFirst = [...document.querySelectorAll("[data-week]")];
  const neighbours = {
    before: newestFirst.find((link) => link.dataset.week < date),
    after: newestFirst.findLast((link) => link.dataset.week > date),
  };
  if (Object.hasOwn(neighbours, direction)) {
    if (neighbours[direction]) location.replace(neighbours[direction].href + (route.length ? `#${route.join("/")}` : ""));
    else Object.assign(document.getElementById("no-such-week"), { hidden: false, textContent: `This directory has no report from ${direction} ${date}.` });
  }
}
