// Line charts of the last few minutes, as plain SVG.

import { make } from "./dom.js";

/**
 * @typedef {object} Series
 * @property {(number | null)[]} values Oldest first. Null leaves a gap.
 * @property {string} colour A class.
 * @property {boolean} [isShare] It runs from 0 to 1 on a scale of its own, and is dashed.
 */

/** How many seconds a chart spans: what there is, from one minute up. @param {number} points */
export const span = (points) => Math.max(60, points);

/** The round number at the top of the scale. @param {Series[]} series */
export function top(series) {
  const most = Math.max(1, ...series.flatMap((one) => (one.isShare ? [] : one.values.map((value) => value ?? 0))));
  const unit = 10 ** Math.floor(Math.log10(most));
  return unit * ([1, 2, 3, 5].find((step) => step * unit >= most) ?? 10);
}

/**
 * @param {Series[]} series
 * @param {string} label For screen readers.
 * @param {string} [size] A class.
 */
export function chart(series, label, size = "") {
  const [points, most] = [series[0].values.length, top(series)];
  const width = span(points) - 1;
  const paths = series.flatMap(({ values, colour, isShare }) => {
    /** @type {[number, number][][]} */
    const runs = [[]];
    values.forEach((value, nth) => {
      if (value === null) runs.push([]);
      else runs[runs.length - 1].push([width - (points - 1 - nth), 100 - (100 * value) / (isShare ? 1 : most)]);
    });
    const drawn = runs.filter((run) => run.length > 0);
    const line = drawn.map((run) => `M${run.join("L")}`).join("");
    const area = drawn.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
    return isShare
      ? [make(`path.dashed.${colour}`, { d: line })]
      : [make(`path.area.${colour}`, { d: area }), make(`path.${colour}`, { d: line })];
  });
  const attributes = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return make(`svg.chart.${size}`, attributes, paths);
}
