"use strict";
const RELOAD_MS = 60_000, OUTDATED_MINUTES = 15;
const form = document.getElementById("filters"), table = document.getElementById("patients");
const headers = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
const collator = new Intl.Collator(undefined, { numeric: true });
const storageKey = `bedwatch census ${location.pathname}`;
let lastInputMs = 0;

function getSortKey(row, columnIndex) {
  const { number, text } = row.cells[columnIndex].dataset;
  return number === undefined ? text : Number(number);
}

function sortRows(columnIndex, direction) {
  const sign = direction === "ascending" ? 1 : -1;
  const keyedRows = rows.map(row => [getSortKey(row, columnIndex), row]).sort(([first], [second]) => {
    if (first === undefined || second === undefined) return (first === undefined) - (second === undefined);
    return sign * (typeof first === "number" ? (first > second) - (first < second) : collator.compare(first, second));
  });
  for (const [, row] of keyedRows) table.tBodies[0].append(row);
  for (const header of headers) header.removeAttribute("aria-sort");
  headers[columnIndex].setAttribute("aria-sort", direction);
}

function filterRows() {
  const { status, hospital, unit, search } = Object.fromEntries(new FormData(form));
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.hidden = !((!status || row.classList.contains(status))
      && (!hospital || row.dataset.hospital === hospital)
      && (!unit || row.dataset.unit === unit)
      && words.every(word => row.textContent.toLowerCase().includes(word)));
  }
  const selected = [...form.querySelectorAll("select")].filter(select => select.value);
  const criteria = [status, ...selected.map(select => select.selectedOptions[0].text), ...words].filter(Boolean);
  const notice = document.getElementById("selection");
  notice.textContent = `Showing ${rows.filter(row => !row.hidden).length} of ${rows.length}: ${criteria.join(", ")}.`;
  notice.hidden = !criteria.length;
}

// The state is not in the URL, which the browser's history would retain with a patient's id.
function saveState() {
  lastInputMs = Date.now();
  const columnIndex = headers.findIndex(header => header.hasAttribute("aria-sort"));
  const sort = [columnIndex, headers[columnIndex].getAttribute("aria-sort")];
  try {
    sessionStorage.setItem(storageKey, JSON.stringify({ sort, filters: [...new FormData(form)] }));
  } catch { /* storage is disabled */ }
}

function restoreState() {
  try {
    const { sort, filters } = JSON.parse(sessionStorage.getItem(storageKey));
    for (const [name, value] of filters) if (form.elements[name]) form.elements[name].value = value;
    for (const select of form.querySelectorAll("select")) select.selectedIndex = Math.max(select.selectedIndex, 0);
    filterRows();
    sortRows(...sort);
  } catch { /* no state is stored, or storage is disabled */ }
}

function updateOutdatedNotice() {
  const minutes = Math.floor((Date.now() - document.body.dataset.writtenMs) / 60_000);
  const notice = document.getElementById("outdated");
  notice.hidden = !(minutes >= OUTDATED_MINUTES);
  const age = minutes < 120 ? `${minutes} minutes` : `${Math.floor(minutes / 60)} hours`;
  notice.textContent = notice.hidden ? "" : `This page has not been updated for ${age}. Its risks and times are that much older than shown.`;
}

headers.forEach((header, columnIndex) => header.querySelector("button")?.addEventListener("click", ({ target }) => {
  const reversed = { ascending: "descending", descending: "ascending" }[header.getAttribute("aria-sort")];
  sortRows(columnIndex, reversed ?? target.dataset.direction);
  saveState();
}));
form.addEventListener("input", () => { filterRows(); saveState(); });
form.addEventListener("submit", event => event.preventDefault());
document.getElementById("print").addEventListener("click", () => print());
document.addEventListener("visibilitychange", updateOutdatedNotice);
addEventListener("beforeprint", updateOutdatedNotice);
setInterval(() => Date.now() - lastInputMs < RELOAD_MS / 2 ? updateOutdatedNotice() : location.reload(), RELOAD_MS);
restoreState();
updateOutdatedNotice();
