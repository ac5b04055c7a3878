// Progressive enhancement: the page can be read, expanded and printed without this script.
const collapsibles = [...document.querySelectorAll("details")], openAll = document.getElementById("open-all");
for (const collapsible of collapsibles) {
  const content = collapsible.nextElementSibling;
  content.addEventListener("beforematch", () => { collapsible.open = true; });
  collapsible.addEventListener("toggle", () => {
    content.hidden = collapsible.open ? false : "until-found";
    if (!collapsible.open) openAll.checked = false;
  });
}
openAll.addEventListener("change", () => collapsibles.forEach(collapsible => { collapsible.open = openAll.checked; }));

for (const container of document.querySelectorAll("main .scroll")) {
  container.addEventListener("scroll", () => container.classList.toggle("moved", container.scrollLeft > 0));
}

const links = [...document.querySelectorAll("nav a")];
function markCurrentSection() {
  const atEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 2;
  const top = link => document.getElementById(link.getAttribute("href").slice(1)).getBoundingClientRect().top;
  const hashTarget = atEnd && links.find(link => link.hash === location.hash && top(link) >= 0);
  const current = hashTarget || links.findLast(link => atEnd || top(link) < 120) || links[0];
  if (!current || current.hasAttribute("aria-current")) return;
  links.forEach(link => link.removeAttribute("aria-current"));
  current.setAttribute("aria-current", "location");
  current.parentElement.scrollLeft = current.offsetLeft - innerWidth / 3;
}
for (const event of ["scroll", "hashchange", "load"]) addEventListener(event, markCurrentSection);
