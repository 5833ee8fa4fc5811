// Filters, sorts and pages the items. Text goes in through textContent only, and one page of rows exists at a time.
(() => {
  const PAGE = 20;
  const data = JSON.parse(document.getElementById("mp-data").textContent);
  const [pick, status, arm, search, all, rule, count, previous, next, table] =
    ["pick", "status", "arm", "search", "all", "rule", "count", "previous", "next", "table"]
      .map(name => document.getElementById("mp-" + name));
  const figure = n => n.toLocaleString("en-US");
  const everything = Array.from({length: data.rows}, (_, row) => row);
  const collator = new Intl.Collator("en", {numeric: true});
  let rows = everything, filled = [], page = 0, sorted = null, descending = false;

  for (const column of data.columns) {
    column.cells = column.codes ? column.codes.map(code => column.values[code]) : column.values;
    const known = column.values.filter(value => value !== null);
    column.numeric = known.every(value => typeof value === "number");
    column.whole = known.every(Number.isInteger);
    column.kind = column.numeric ? "mp-number" : known.some(v => v.length > (column.name === "id" ? 40 : 24)) ? "mp-long" : "mp-short";
  }
  const [arms, statuses] = ["arm", "status"].map(name => data.columns.find(column => column.name === name));
  for (const name of data.arms) arm.add(new Option(name, name));
  for (const name of new Set(statuses?.values)) if (name !== null) status.add(new Option(name, name));
  data.selections.forEach((one, i) => pick.add(new Option(`${one.name} (${figure(one.rows.length)})`, i)));
  arm.parentElement.hidden = new Set(arms?.values).size < 2;
  status.parentElement.hidden = status.length < 3;
  pick.parentElement.hidden = !data.selections.length;
  all.parentElement.hidden = data.columns.every(column => column.main);

  function shown(column, value) {
    if (value === null) return "–";
    if (!column.numeric || column.whole) return value;
    return value && Math.abs(value) < 0.0005 ? value.toExponential(1) : value.toFixed(3);
  }

  function compare(a, b) {
    const x = sorted.cells[a], y = sorted.cells[b];
    if (x === null || y === null) return (x === null) - (y === null);  // blanks go last either way
    return (sorted.numeric ? x - y : collator.compare(x, y)) * (descending ? -1 : 1);
  }

  const unaccented = text => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
  const searchable = column => column.searchable ??= column.cells.map(cell => unaccented(String(cell ?? "")));

  function select() {
    const chosen = data.selections[pick.value], words = unaccented(search.value).split(/\s+/).filter(Boolean);
    const texts = data.columns.filter(column => !column.numeric && (column.main || all.checked));
    rows = (chosen ? chosen.rows : everything).filter(row =>
      (!arm.selectedIndex || String(arms.cells[row]) === arm.value) &&
      (!status.selectedIndex || String(statuses.cells[row]) === status.value) &&
      words.every(word => texts.some(column => searchable(column)[row].includes(word))));
    if (sorted) rows.sort(compare);
    rule.textContent = chosen ? chosen.rule : "";
    page = 0;
    draw();
  }

  function draw() {
    const visible = rows.slice(page * PAGE, (page + 1) * PAGE);
    filled = data.columns.filter(column => (column.main || all.checked) &&
      (column === sorted || !rows.length || visible.some(row => column.cells[row] !== null)));
    table.replaceChildren();
    const head = table.createTHead().insertRow(), body = table.createTBody();
    for (const column of filled) {
      const cell = head.appendChild(document.createElement("th"));
      const button = cell.appendChild(document.createElement("button"));
      cell.className = column.kind;
      cell.dataset.reading = column.reading;
      if (column === sorted) cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
      button.textContent = column.name.replaceAll("_", " ");
      button.onclick = () => {
        descending = column === sorted && !descending;
        sorted = column;
        select();
        table.querySelector("[aria-sort] button").focus();
      };
    }
    for (const row of visible) {
      const line = body.insertRow();
      for (const column of filled) {
        const cell = Object.assign(line.insertCell(), {className: column.kind, textContent: shown(column, column.cells[row])});
        cell.dataset.label = `${column.name.replaceAll("_", " ")}\n${column.reading}`.trim();
      }
    }
    const first = page * PAGE, rest = data.total - data.rows;
    count.textContent = (rows.length ? `${figure(first + 1)} to ${figure(first + visible.length)} of ${figure(rows.length)}`
      : "No row matches") + (rest ? `; ${figure(rest)} more rows did not fit in this page` : "");
    previous.disabled = !page;
    next.disabled = first + PAGE >= rows.length;
  }

  for (const control of [status, arm, all]) control.onchange = select;
  pick.onchange = () => { sorted = null; select(); };  // a selection has an order of its own
  for (const link of document.querySelectorAll("[data-pick]")) link.onclick = () => {
    pick.value = data.selections.findIndex(one => one.name === link.dataset.pick);
    status.value = arm.value = search.value = "";
    pick.onchange();
  };
  search.oninput = select;
  previous.onclick = () => { page--; draw(); };
  next.onclick = () => { page++; draw(); };
  // After Back, the browser refills the controls once this script has run, and fires no change.
  addEventListener("pageshow", () => setTimeout(select));
  select();
})();
