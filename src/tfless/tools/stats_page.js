const filter = document.querySelector("input");
const sections = [...document.querySelectorAll("details")];
const openAtFirst = sections.map((section) => section.open);
const byText = new Intl.Collator("en", { numeric: true }).compare;

filter.addEventListener("input", () => {
  const wanted = filter.value.trim().toLowerCase();
  const matches = new Set();
  sections.forEach((section, index) => {
    const rows = [...section.querySelector("tbody").rows];
    for (const row of rows) {
      const name = row.cells[0];
      row.hidden = !`${name.textContent}\n${name.title}`.toLowerCase().includes(wanted);
      if (!row.hidden) matches.add(name.title);
    }
    section.hidden = rows.every((row) => row.hidden);
    section.open = wanted !== "" || openAtFirst[index];
  });
  document.querySelector("output").value = wanted ? `${matches.size} matching` : "";
});

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}

// Text starts ascending and numbers with the largest. Empty cells always come last.
function sortBy(header) {
  const column = header.cellIndex;
  const isText = column < 2;
  const ascending = header.ariaSort ? header.ariaSort === "descending" : isText;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = ascending ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first.cells[column], second.cells[column]];
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const order = isText ? byText(a.textContent, b.textContent) : a.dataset.value - b.dataset.value;
    return ascending ? order : -order;
  });
  for (const row of rows) body.append(row);
}
