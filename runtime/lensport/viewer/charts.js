// Ranks of the pinned tokens as curves, on a log scale with rank 1 at the top.

const CHART = { width: 306, height: 118, left: 32, right: 8, top: 8, bottom: 18 };

/** Each of `series` is {colour, second, ranks}; `labels` name the points along x, and `cursor` marks one. */
function rankChart(title, labels, cursor, series, vocabulary) {
  const { width, height, left, right, top, bottom } = CHART;
  const x = (index) => left + ((width - left - right) * index) / Math.max(1, labels.length - 1);
  const y = (rank) => top + ((height - top - bottom) * Math.log(rank)) / Math.log(vocabulary);
  const parts = [];
  for (let rank = 1; rank < vocabulary; rank *= 10) {
    parts.push(make("line", { x1: left, x2: width - right, y1: y(rank), y2: y(rank) }));
    parts.push(make("text", { x: left - 4, y: y(rank) + 3, "text-anchor": "end" }, rank < 1000 ? rank : `${rank / 1000}k`));
  }
  for (let index = 0; index < labels.length; index += Math.ceil(labels.length / 8)) {
    parts.push(make("text", { x: x(index), y: height - 4, "text-anchor": "middle" }, labels[index]));
  }
  parts.push(make("line.cursor", { x1: x(cursor), x2: x(cursor), y1: top, y2: height - bottom }));
  for (const { colour, second, ranks } of series) {
    const steps = ranks.map((rank, index) => (rank ? `${ranks[index - 1] ? "L" : "M"}${x(index).toFixed(1)} ${y(rank).toFixed(1)}h0` : ""));
    parts.push(make(second ? "path.second" : "path", { d: steps.join(""), "--pin": colour }));
  }
  return [make("h2", {}, title), make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, ...parts)];
}

function drawCurves(run, cell, modes, pins) {
  if (!cell || !pins.length) return $("curves").replaceChildren();
  const { sites, vocab_size } = run.meta;
  const series = (points, resultAt) =>
    pins.flatMap((pin, index) =>
      modes.map((mode, order) => ({
        colour: pinColour(index),
        second: order > 0,
        ranks: points.map((_, point) => run.rank(resultAt(point, mode), pin.id)),
      })),
    );
  const overSites = series(sites, (site, mode) => run.result(cell.position, site, mode));
  const overPositions = series(run.tokens, (position, mode) => run.result(position, cell.site, mode));
  $("curves").replaceChildren(
    ...rankChart(`Rank by block, at position ${cell.position}`, sites.map(blockOf), cell.site, overSites, vocab_size),
    ...rankChart(`Rank by position, at block ${blockOf(sites[cell.site])}`, [...run.tokens.keys()], cell.position, overPositions, vocab_size),
    make("div.muted", {}, modes.length > 1 ? "Solid: Jacobian lens. Dashed: logit lens." : ""),
  );
}
