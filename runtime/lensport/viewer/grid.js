// The position-by-site grid. Only the rows in view exist, so its size costs nothing.

const READING_HEIGHT = 22, HEAD_HEIGHT = 24, LABEL_WIDTH = 118, CELL_WIDTH = 104, SPARE_ROWS = 4;

class GridView {
  run = null;
  rows = new Map();
  following = true;

  /** `events` has `point(cell or null)`, `select(cell)` and `pick(cell)`; a cell is {view, position, site}. */
  constructor(section, events) {
    this.section = section;
    this.element = section.querySelector(".grid");
    this.element.addEventListener("scroll", () => this.drawRows());
    this.element.addEventListener("mouseleave", () => events.point(null));
    this.element.addEventListener("mousemove", (event) => events.point(this.cellAt(event)));
    this.element.addEventListener("click", (event) => this.cellAt(event) && events.select(this.cellAt(event)));
    this.element.addEventListener("dblclick", (event) => this.cellAt(event) && events.pick(this.cellAt(event)));
    this.element.addEventListener("keydown", (event) => this.onKey(event, events));
    for (const name of ["wheel", "pointerdown", "keydown"]) {
      this.element.addEventListener(name, () => (this.following = false), { passive: true });
    }
    new ResizeObserver(() => this.drawRows()).observe(this.element);
  }

  /** `look` is {modes, pin, selected, version}. Rows are rebuilt only when their content changes. */
  draw(run, look) {
    const key = JSON.stringify([look.modes, look.pin, look.version, Boolean(run?.meta)]);
    if (run !== this.run || key !== this.key) this.reset(run, look);
    Object.assign(this, { run, look, key });
    if (!run?.meta) return;
    this.sheet.style.height = `${HEAD_HEIGHT + run.tokens.length * this.rowHeight}px`;
    this.element.setAttribute("aria-rowcount", run.tokens.length + 1);
    if (this.following && run.tokens.length !== this.drawn) this.element.scrollTop = this.element.scrollHeight;
    this.drawn = run.tokens.length;
    this.drawRows();
  }

  reset(run, look) {
    const { scrollTop, scrollLeft } = this.element, before = this.rowHeight;
    this.rows.clear();
    this.rowHeight = READING_HEIGHT * look.modes.length + 1;
    if (run !== this.run) this.following = true;
    if (!run?.meta) {
      const hint = "Run a prompt to see what each block holds at each token. Rows are tokens, and columns are blocks from first to last.";
      this.element.replaceChildren(make("p.empty", {}, run ? "Waiting for the model…" : hint));
      return;
    }
    const names = run.meta.sites.map((site) => make("div.cell", { role: "columnheader", title: site }, blockOf(site)));
    const head = make("div.row.head", { role: "row" }, make("div.label", { role: "columnheader" }, "block →"), ...names);
    const sizes = { "--columns": names.length, "--row": `${this.rowHeight}px`, "--label": `${LABEL_WIDTH}px`, "--cell": `${CELL_WIDTH}px` };
    this.sheet = make("div.sheet", sizes, head);
    this.sheet.style.height = `${HEAD_HEIGHT + run.tokens.length * this.rowHeight}px`;
    this.element.replaceChildren(this.sheet);
    // A new run opens on the late blocks, where tokens are most readable.
    const fresh = !this.opened && this.element.clientWidth > 0;
    this.opened ||= fresh;
    this.element.scrollTo(fresh ? this.element.scrollWidth : scrollLeft, (scrollTop * this.rowHeight) / (before ?? this.rowHeight));
  }

  drawRows() {
    if (!this.run?.meta) return;
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / this.rowHeight) - SPARE_ROWS);
    const end = Math.min(this.run.tokens.length, Math.ceil((scrollTop + clientHeight) / this.rowHeight) + SPARE_ROWS);
    for (const [position, row] of this.rows) {
      if (position >= first && position < end) continue;
      row.remove();
      this.rows.delete(position);
    }
    for (let position = first; position < end; position++) {
      if (!this.rows.has(position)) this.rows.set(position, this.sheet.appendChild(this.makeRow(position)));
    }
    this.element.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    const { selected } = this.look, cell = selected && this.rows.get(selected.position)?.children[selected.site + 1];
    cell?.setAttribute("aria-selected", "true");
    this.element.setAttribute("aria-activedescendant", cell?.id ?? "");
  }

  makeRow(position) {
    const token = this.run.tokens[position];
    const label = make("div.label", { role: "rowheader" }, make("span.muted", {}, position), tokenSpan(token));
    const cells = this.run.meta.sites.map((_, site) => {
      const where = { role: "gridcell", id: `${this.section.id}-${position}-${site}`, "data-position": position, "data-site": site };
      return make("div.cell", where, ...this.look.modes.map((mode) => this.makeReading(this.run.result(position, site, mode))));
    });
    const row = make(token.generated ? "div.row.generated" : "div.row", { role: "row", "aria-rowindex": position + 2 }, label, ...cells);
    row.style.top = `${HEAD_HEIGHT + position * this.rowHeight}px`;
    return row;
  }

  makeReading(result) {
    const best = result?.top[0], text = best ? tokenSpan(best) : "";
    if (this.look.pin === null) return make("div.reading", { "--heat": `${100 * ((best && probabilityOf(best)) ?? 0)}%` }, text);
    const rank = this.run.rank(result, this.look.pin);
    const heat = rank ? Math.max(0, 1 - Math.log10(rank) / 3.5) : 0;
    const short = rank >= 1000 ? `${Math.round(rank / 1000)}k` : rank ?? "";
    return make("div.reading.ranked", { "--heat": `${100 * heat}%` }, text, make("small", {}, short));
  }

  cellAt(event) {
    const data = event.target.closest("[data-site]")?.dataset;
    return data ? { view: this, position: Number(data.position), site: Number(data.site) } : null;
  }

  onKey(event, events) {
    if (!this.run?.tokens.length) return;
    const rows = this.run.tokens.length, columns = this.run.meta.sites.length;
    const { position, site } = this.look.selected ?? { position: 0, site: columns - 1 };
    const page = Math.floor(this.element.clientHeight / this.rowHeight) - 1;
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-page, 0], PageDown: [page, 0], Home: [0, -columns], End: [0, columns], Enter: [0, 0] }[event.key];
    if (!move) return;
    event.preventDefault();
    const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
    const cell = { view: this, position: clamp(position + move[0], rows), site: clamp(site + move[1], columns) };
    this.look.selected = cell;
    events[event.key === "Enter" ? "pick" : "select"](cell);
    this.reveal(cell);
  }

  reveal({ position, site }) {
    const { scrollTop, scrollLeft, clientHeight, clientWidth } = this.element;
    const width = (this.sheet.offsetWidth - LABEL_WIDTH) / this.run.meta.sites.length;
    const within = (now, start, size, room) => Math.min(start, Math.max(now, start + size - room));
    this.element.scrollTo(
      within(scrollLeft, site * width, width, clientWidth - LABEL_WIDTH),
      within(scrollTop, position * this.rowHeight, this.rowHeight, clientHeight - HEAD_HEIGHT),
    );
  }
}
