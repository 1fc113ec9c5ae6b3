// Sorting and filtering for the table of measurements.
const table = document.getElementById("measurements");
const filter = document.getElementById("filter");
const headers = [...table.tHead.rows[0].cells];
const rows = [...table.tBodies[0].rows];
const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
const collator = new Intl.Collator("en", { numeric: true });

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  rows.forEach((row, index) => {
    row.hidden = !words.every((word) => texts[index].includes(word));
  });
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${rows.length}`;
}

function sortBy(header, column) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const keyed = rows.map((row) => [row.cells[column].dataset.value ?? row.cells[column].textContent, row]);
  const compare = header.classList.contains("number") ? (a, b) => a - b : collator.compare;
  // Empty cells go last in either direction.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  const sorted = document.createDocumentFragment();
  keyed.forEach(([, row]) => sorted.append(row));
  table.tBodies[0].append(sorted);
}

headers.forEach((header, column) => header.addEventListener("click", () => sortBy(header, column)));
filter.addEventListener("input", applyFilter);
applyFilter();
