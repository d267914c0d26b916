// Each frame has a step and a caption, and an image, a text, or a histogram's low, high and counts.

function picture(frame) {
  const image = element("img", { src: frame.image, alt: `Step ${frame.step}` });
  image.addEventListener("load", () => image.classList.toggle("coarse", image.naturalWidth <= 320));
  return image;
}

function bars({ low, high, counts }) {
  const [x, y] = [scale([low, high], false, LEFT, RIGHT), scale([0, ...counts], false, BOTTOM, TOP)];
  const svg = element("svg", { viewBox: `0 0 ${WIDTH} ${BOTTOM + 30}`, role: "img", "aria-label": "Histogram" });
  const write = (text, at, height, anchor) => svg.append(element("text", { x: at, y: height, "text-anchor": anchor }, text));
  for (const tick of x.ticks) write(spell(tick), x.place(tick), BOTTOM + 18, "middle");
  for (const tick of y.ticks.filter(Number.isInteger)) {
    svg.append(element("path", { d: `M${LEFT} ${y.place(tick)}H${RIGHT}`, stroke: "#e4e8ec" }));
    write(spell(tick), LEFT - 6, y.place(tick) + 4, "end");
  }
  const tops = counts.map((count, n) => `V${y.place(count)}H${x.place(low + ((n + 1) * (high - low)) / counts.length)}`);
  svg.append(element("path", { d: `M${x.place(low)} ${y.place(0)}${tops.join("")}V${y.place(0)}Z`, fill: "#0072B2" }));
  return svg;
}

// Up to six of the images, from the first to the last. A click goes to one's step.
function filmstrip(frames, goTo) {
  const images = frames.filter((frame) => frame.image);
  const count = images.length > 1 ? Math.min(6, images.length) : 0;
  const buttons = Array.from({ length: count }, (_, n) => {
    const frame = images[Math.round((n * (images.length - 1)) / (count - 1))];
    const button = element("button", {}, picture(frame), spell(frame.step));
    button.addEventListener("click", () => goTo(frame.step));
    return button;
  });
  return element("div", { class: "strip" }, ...buttons);
}

// One slider moves all configurations. Each shows the last frame that it has by then.
function gallery({ name, series }) {
  const steps = [...new Set(series.flatMap((one) => one.frames.map((frame) => frame.step)))].sort((a, b) => a - b);
  const last = steps.length - 1;
  const slider = element("input", { type: "range", max: last, value: last, "aria-label": `The step of ${name}` });
  const places = series.map(() => element("div"));
  const goTo = (step) => {
    slider.value = steps.indexOf(step);
    for (const [n, { frames }] of series.entries()) {
      const frame = frames.findLast((one) => one.step <= step) ?? frames[0];
      const content = frame.image ? picture(frame) : frame.counts ? bars(frame) : element("pre", {}, frame.text);
      const caption = [`Step ${spell(frame.step)}`, frame.caption].filter(Boolean).join(" · ");
      places[n].replaceChildren(element("p", { class: "quiet" }, caption), content);
    }
  };
  slider.addEventListener("input", () => goTo(steps[slider.value]));
  goTo(steps[last]);
  const figures = series.map((one, n) => element("figure", {}, element("figcaption", {}, one.name), places[n], filmstrip(one.frames, goTo)));
  const size = series.length > 1 ? "gallery wide" : "gallery";
  return element("section", { class: size }, element("h3", {}, name), last ? slider : "", element("div", {}, ...figures));
}
