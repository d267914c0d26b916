"use strict";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [540, 290, 60, 520, 12, 246];
const DASHES = ["", "7 3", "7 3 2 3", "2 3"];

// Text goes in as text nodes only, so a setting's value can never become markup.
function element(tag, attributes = {}, ...children) {
  const isShape = ["svg", "path", "circle", "text"].includes(tag);
  const made = isShape
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function spell(value, digits = 4) {
  const size = Math.abs(value);
  if (size >= 1e7 || (size && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

function evenTicks(low, high) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function logTicks(low, high) {
  if (high - low < 0.8) return evenTicks(10 ** low, 10 ** high);
  const powers = high - low > 6 ? evenTicks(low, high) : [...Array(8).keys()].map((n) => Math.floor(low) + n);
  const factors = high - low < 3 ? [1, 3] : [1];
  const ticks = powers.flatMap((power) => factors.map((factor) => factor * 10 ** power));
  return ticks.filter((tick) => low <= Math.log10(tick) && Math.log10(tick) <= high);
}

function scale(values, isLog, from, to) {
  const usable = isLog ? values.filter((value) => value > 0).map(Math.log10) : values;
  let low = usable.reduce((a, b) => Math.min(a, b), usable[0] ?? 0);
  let high = usable.reduce((a, b) => Math.max(a, b), low);
  const margin = high - low > 1e-9 * Math.abs(high) ? (high - low) * 0.03 : Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const share = (value) => ((isLog ? Math.log10(Math.max(value, 10 ** low)) : value) - low) / (high - low);
  return { place: (value) => from + share(value) * (to - from), ticks: (isLog ? logTicks : evenTicks)(low, high) };
}

function stroke(line) {
  return { fill: "none", stroke: line.colour, "stroke-width": 1.8, "stroke-dasharray": DASHES[line.number % 4] };
}

function labelled(line, text) {
  const sample = element("svg", { viewBox: "0 0 26 10" }, element("path", { d: "M0 5H26", ...stroke(line) }));
  return element("div", {}, sample, text);
}

function legend(lines) {
  return element("div", { class: "legend" }, ...lines.map((line) => labelled(line, line.name)));
}

// Each line has a name, a colour, a number, x and y, and may have a band from low to high.
function chart(title, xName, lines, { logX = false, logY = false } = {}) {
  const x = scale(lines.flatMap((line) => line.x).concat(logX ? [] : [0]), logX, LEFT, RIGHT);
  const y = scale(lines.flatMap((line) => [...(line.low ?? line.y), ...(line.high ?? [])]), logY, BOTTOM, TOP);
  const svg = element("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  const rule = (d) => svg.appendChild(element("path", { d, stroke: "#e4e8ec" }));
  const write = (text, at, height, anchor) => svg.append(element("text", { x: at, y: height, "text-anchor": anchor }, text));
  for (const tick of x.ticks) {
    rule(`M${x.place(tick)} ${TOP}V${BOTTOM}`);
    write(spell(tick), x.place(tick), BOTTOM + 16, "middle");
  }
  for (const tick of y.ticks) {
    rule(`M${LEFT} ${y.place(tick)}H${RIGHT}`);
    write(spell(tick, 6), LEFT - 6, y.place(tick) + 4, "end");
  }
  write(xName, (LEFT + RIGHT) / 2, HEIGHT - 10, "middle");

  for (const line of lines) {
    const through = (values) => values.map((value, n) => `${x.place(line.x[n])} ${y.place(value)}`);
    if (line.low) {
      const outline = [...through(line.low), ...through(line.high).reverse()];
      svg.append(element("path", { d: `M${outline.join("L")}Z`, fill: line.colour, stroke: line.colour, opacity: 0.16 }));
    }
    svg.append(element("path", { d: `M${through(line.y).join("L")}`, ...stroke(line) }));
    for (const [n, value] of line.y.length < 25 ? line.y.entries() : []) {
      svg.append(element("circle", { cx: x.place(line.x[n]), cy: y.place(value), r: 2.6, fill: line.colour }));
    }
  }
  const tip = element("div", { class: "tip", hidden: "" });
  showValuesOnHover(svg, tip, rule(""), x, xName, lines);
  return element("figure", {}, element("figcaption", {}, title), svg, tip);
}

function showValuesOnHover(svg, tip, cursor, x, xName, lines) {
  cursor.setAttribute("stroke", "#59636e");
  svg.addEventListener("pointermove", (event) => {
    const box = svg.getBoundingClientRect();
    const pointer = ((event.clientX - box.left) / box.width) * WIDTH;
    const distance = (value) => Math.abs(x.place(value) - pointer);
    const closest = (values) => values.reduce((best, value) => (distance(value) < distance(best) ? value : best));
    const at = closest(lines.flatMap((line) => line.x));
    const rows = lines.flatMap((line) => {
      const n = line.x.indexOf(closest(line.x));
      if (Math.abs(x.place(line.x[n]) - x.place(at)) > 12) return [];
      const band = line.low ? ` (${spell(line.low[n])} to ${spell(line.high[n])})` : "";
      return [labelled(line, `${spell(line.y[n])}${band} · ${line.name}`)];
    });
    tip.replaceChildren(element("b", {}, `${xName}: ${spell(at)}`), ...rows);
    Object.assign(tip.style, pointer < WIDTH / 2 ? { left: "", right: 0 } : { left: "12%", right: "" });
    tip.hidden = false;
    cursor.setAttribute("d", `M${x.place(at)} ${TOP}V${BOTTOM}`);
  });
  svg.addEventListener("pointerleave", () => {
    tip.hidden = true;
    cursor.setAttribute("d", "");
  });
}
