// Sorts and filters the table of tensors. It only moves and hides rows, so names stay text.
const table = document.getElementById("list");
const filter = document.getElementById("filter");
const showAll = document.getElementById("all");
const headers = [...table.tHead.rows[0].cells];
const rows = [...table.tBodies[0].rows];
const collator = new Intl.Collator("en", { numeric: true });
let limit = Number(table.dataset.firstRows);

function show() {
  const words = filter.value.toLowerCase().split(/[\s*]+/);
  let matches = 0;
  for (const row of rows) {
    const text = `${row.cells[0].textContent} ${row.cells[1].textContent}`.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || ++matches > limit;
  }
  document.getElementById("count").value = `${Math.min(matches, limit)} of ${rows.length}`;
  showAll.hidden = matches <= limit;
  showAll.textContent = `Show all ${matches}`;
}

// Numbers start with the greatest and names with the first. An empty cell always goes last.
function sort(header) {
  const cell = (row) => row.cells[header.cellIndex];
  const numeric = "key" in cell(rows[0]).dataset;
  const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
  const sign = descending ? -1 : 1;
  const keys = new Map(rows.map((row) => [row, cell(row).dataset.key ?? cell(row).textContent]));
  const compare = numeric ? (a, b) => a - b : collator.compare;
  rows.sort((one, other) => {
    const [a, b] = [keys.get(one), keys.get(other)];
    return (a === "") - (b === "") || sign * compare(a, b);
  });
  for (const other of headers) other.ariaSort = null;
  header.ariaSort = descending ? "descending" : "ascending";
  table.tBodies[0].replaceChildren(...rows);
  show();
}

for (const header of headers) header.addEventListener("click", () => sort(header));
filter.addEventListener("input", show);
showAll.addEventListener("click", () => {
  limit = Infinity;
  show();
});
document.addEventListener("click", ({ target }) => {
  if (target.dataset.name === undefined) return;
  filter.value = target.dataset.name;
  show();
  document.getElementById("tensors").scrollIntoView();
});
show();
