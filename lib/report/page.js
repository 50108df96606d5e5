"use strict";
// Draws the plots. A curve is a list of stretches of steps, as page.cpp writes them.
const runs = JSON.parse(document.getElementById("data").textContent);
const boxes = document.querySelectorAll(".overview input");
const names = [...document.querySelectorAll(".overview .run")].map((label) => label.textContent);
const [FIRST, LAST, MEAN, LOW, HIGH] = [0, 1, 2, 3, 4];
const PLOTS = [
  { title: "Loss", key: "loss", dots: "eval_loss", note: "circles: validation" },
  { title: "Epsilon", key: "epsilon", fromZero: true },
  { title: "Validation perplexity", key: "eval_perplexity", marked: true },
  ...[...document.querySelectorAll("#sources li")].map((source, index) => (
    { title: `Validation loss on ${source.textContent}`, key: `source_${index}`, marked: true })),
  ...Object.entries({
    reward_accuracy: "Reward accuracy",
    reward_margin: "Reward margin",
    chosen_logp: "Log-probability of the chosen side",
    rejected_logp: "Log-probability of the rejected side",
  }).map(([key, title]) => ({ title, key, dots: `eval_${key}`, note: "circles: validation" })),
  { title: "Learning rate", key: "lr", fromZero: true },
  { title: "Gradient norm", key: "grad_norm", fromZero: true },
  { title: "Router loss", key: "router_loss" },
  { title: "Busiest expert", key: "busiest_expert", fromZero: true, note: "1: an even share" },
  { title: "Unused experts", key: "unused_experts", fromZero: true },
  { title: "Tokens a second", key: "tokens_per_second", fromZero: true },
  { title: "Peak memory", key: "peak_memory_bytes", fromZero: true, bytes: true, note: "dashed: planned" },
  { title: "Loss scale", key: "loss_scale", fromZero: true },
];

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function spell(value, digits = 4) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (size > 0 && (size < 1e-3 || size >= 1e12)) return rounded.toExponential();
  return rounded.toLocaleString("en", { notation: size >= 1e4 ? "compact" : "standard", maximumSignificantDigits: digits });
}

// Round numbers that enclose low and high, in about `count` intervals.
function linearTicks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / count, Math.abs(high) * 1e-5, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const interval = power * [1, 2, 5, 10].find((factor) => factor * power * 1.001 >= rough);
  const first = Math.floor(low / interval);
  const length = Math.max(2, Math.ceil(high / interval) - first + 1);
  return Array.from({ length }, (_, i) => (first + i) * interval);
}

function logTicks(low, high) {
  if (high / low < 4) return linearTicks(low, high, 4).map((tick) => tick || low);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const ticks = [];
  for (let power = first, by = Math.ceil((last - first) / 6); power < last + by; power += by) {
    ticks.push(...(last - first > 3 ? [1] : [1, 2, 5]).map((factor) => factor * 10 ** power));
  }
  return ticks.filter((_, i) => !(ticks[i + 1] <= low) && !(ticks[i - 1] >= high));
}

const middle = (stretch) => (stretch[FIRST] + stretch[LAST]) / 2;
const shownRuns = () => runs.map((_, index) => index).filter((index) => boxes[index]?.checked ?? true);
const curvesOf = (plot, index) => [runs[index][plot.key], runs[index][plot.dots] ?? []];
const lastStep = () =>
  Math.max(1, ...shownRuns().flatMap((index) => Object.values(runs[index]).map((curve) => curve.at?.(-1)?.[LAST] ?? 0)));

// Draws the axes, and returns the maps from steps and values to pixels.
function drawAxes(svg, plot, logarithmic) {
  const { width, height } = svg.getBoundingClientRect();
  let values = shownRuns().flatMap((index) => [
    ...curvesOf(plot, index).flat().flatMap((stretch) => stretch.slice(MEAN)),
    ...(plot.bytes && runs[index][plot.key].length ? [runs[index].planned] : []),
  ]);
  if (logarithmic) values = values.filter((value) => value > 0);
  if (!values.length) values = [1];
  const high = values.reduce((a, b) => Math.max(a, b));
  const low = values.reduce((a, b) => Math.min(a, b), plot.fromZero && !logarithmic ? 0 : high);
  const [unit, suffix] = !plot.bytes ? [1, ""] : high < 2 ** 30 ? [2 ** 20, " MiB"] : [2 ** 30, " GiB"];
  const ticks = (logarithmic ? logTicks : linearTicks)(low / unit, high / unit, 5);
  const labels = ticks.map((tick) => spell(tick, 6) + suffix);
  const warp = logarithmic ? (value) => Math.log(Math.max(value, ticks[0])) : (value) => value;
  const left = 10 + 6.5 * Math.max(3, ...labels.map((label) => label.length));
  const [right, top, bottom, end] = [width - 8, 6, height - 20, lastStep()];
  const x = (step) => left + ((right - left) * step) / end;
  const y = (value) => bottom - ((bottom - top) * (warp(value / unit) - warp(ticks[0]))) / (warp(ticks.at(-1)) - warp(ticks[0]));
  ticks.forEach((tick, i) => {
    add(svg, "path", { class: "rule", d: `M${left},${y(tick * unit)}H${right}` });
    add(svg, "text", { x: left - 8, y: y(tick * unit) + 4, "text-anchor": "end" }, labels[i]);
  });
  for (const step of linearTicks(0, end, Math.max(3, width / 80), 1).filter((step) => step <= end)) {
    add(svg, "text", { x: x(step), y: height - 3, "text-anchor": "middle" }, step ? spell(step) : "step 0");
  }
  return { x, y, left, right, top, bottom, label: (value) => spell(value / unit) + suffix };
}

function drawRun(svg, plot, index, { x, y, left, right }) {
  const group = add(svg, "g", { style: `--run:${index}` });
  const [curve, dots] = curvesOf(plot, index);
  const points = (stretches, field) => stretches.map((each) => `${x(middle(each)).toFixed(1)},${y(each[field]).toFixed(1)}`);
  if (curve.some((stretch) => stretch[LOW] < stretch[HIGH])) {
    add(group, "polygon", { class: "range", points: [...points(curve, HIGH), ...points(curve, LOW).reverse()].join(" ") });
  }
  add(group, "polyline", { class: "mean", points: points(curve, MEAN).join(" ") });
  if (plot.bytes && curve.length && runs[index].planned) {
    add(group, "path", { class: "planned", d: `M${left},${y(runs[index].planned)}H${right}` });
  }
  for (const marked of [dots, (plot.marked && curve.length < 40) || curve.length === 1 ? curve : []]) {
    const r = marked.length < 60 ? 4 : 1;
    for (const each of marked) add(group, "circle", { class: "dot", cx: x(middle(each)), cy: y(each[MEAN]), r });
  }
}

// Says what each run's nearest stretch holds.
function describe(tip, plot, at, { x, label }) {
  for (const index of shownRuns()) {
    const distance = (stretch) => Math.abs(x(middle(stretch)) - at);
    curvesOf(plot, index).forEach((curve, isValidation) => {
      if (!curve.length) return;
      const [first, last, mean, low, high] = curve.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      const steps = first < last ? `steps ${first.toLocaleString("en")} to ${last.toLocaleString("en")}` : `step ${first.toLocaleString("en")}`;
      const line = add(tip, "div");
      add(line, "span", { class: "run", style: `--run:${index}` }, runs.length > 1 ? `${names[index]} ` : "");
      add(line, "b", {}, label(mean));
      add(line, "small", {}, `${low < high ? ` (${label(low)} to ${label(high)})` : ""} ${isValidation ? "validation, " : ""}${steps}`);
    });
  }
}

function addPlot(plot) {
  const card = add(document.getElementById("plots"), "section", { class: "card plot", id: plot.key });
  const header = add(card, "header");
  add(header, "h3", {}, plot.title);
  if (runs.some((run) => (plot.bytes ? run.planned : run[plot.dots]?.length))) add(header, "small", {}, plot.note);
  const button = add(header, "button", { "aria-pressed": false, title: "Logarithmic scale" }, "log");
  const svg = add(card, "svg", { role: "img", "aria-label": `${plot.title} by step` });
  const tip = add(card, "div", { class: "tip" });
  let axes, cursor;
  const draw = () => {
    svg.replaceChildren();
    axes = drawAxes(svg, plot, button.ariaPressed === "true");
    for (const index of shownRuns()) drawRun(svg, plot, index, axes);
    cursor = add(svg, "path", { class: "cursor" });
  };
  button.onclick = () => {
    button.ariaPressed = button.ariaPressed !== "true";
    draw();
  };
  svg.onpointerleave = () => {
    tip.replaceChildren();
    cursor.removeAttribute("d");
  };
  svg.onpointermove = (event) => {
    const at = Math.min(axes.right, Math.max(axes.left, event.clientX - svg.getBoundingClientRect().left));
    cursor.setAttribute("d", `M${at},${axes.top}V${axes.bottom}`);
    tip.replaceChildren();
    tip.style.cssText = at > (axes.left + axes.right) / 2 ? `left:${axes.left + 24}px` : "right:28px";
    describe(tip, plot, at, axes);
  };
  for (const box of boxes) box.addEventListener("change", draw);
  new ResizeObserver(draw).observe(card);
  return draw;
}

// A card has its width only once all are there.
const filled = PLOTS.filter((plot) => runs.some((run) => run[plot.key].length));
for (const draw of filled.map(addPlot)) draw();
