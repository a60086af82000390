// The browser's half of figure.py.

const CONFIG = {
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
};

async function unpack(model) {
  const id = model.get("library").replace("IPY_MODEL_", "");
  const library = await model.widget_manager.get_model(id);
  const bytes = await (await fetch(`data:application/gzip;base64,${library.get("gzipped")}`)).blob();
  const stream = bytes.stream().pipeThrough(new DecompressionStream("gzip"));
  const source = await new Response(stream).arrayBuffer();
  // Where a page has RequireJS, the bundle would register with that, and set no global.
  const url = URL.createObjectURL(new Blob(["const define = undefined;\n", source], { type: "text/javascript" }));
  const theirs = window.Plotly; // the bundle sets this global, which another extension may be using
  try {
    await import(url);
    return window.Plotly;
  } finally {
    window.Plotly = theirs;
    URL.revokeObjectURL(url);
  }
}

// All figures on the page share one copy of plotly.js.
function sharedPlotly(model) {
  const copies = (globalThis.qworkbenchPlotly ??= {});
  const version = model.get("version");
  copies[version] ??= unpack(model).catch((error) => {
    delete copies[version];
    throw error;
  });
  return copies[version];
}

function render({ model, el }) {
  const canvas = el.appendChild(document.createElement("div"));
  const problem = el.appendChild(document.createElement("div"));
  let Plotly;
  let drawn = {};
  let removed = false;

  function sendClick({ points }) {
    if (points[0]?.customdata) model.send({ clicked: points[0].customdata });
  }

  async function draw() {
    if (!model.get("spec") || !el.clientWidth) return; // hidden: the observer calls again when it shows
    Plotly ??= await sharedPlotly(model);
    const [spec, width] = [model.get("spec"), el.clientWidth];
    if (removed || !spec || !width || (spec === drawn.spec && width === drawn.width)) return;
    const { data, layout } = JSON.parse(spec);
    await Plotly.react(canvas, data, { ...layout, width }, CONFIG);
    canvas.removeAllListeners("plotly_click");
    canvas.on("plotly_click", sendClick);
    drawn = { spec, width };
  }

  function showProblem(error) {
    problem.className = error ? "qw-message qw-error" : "";
    problem.textContent = error ? `The plot could not be drawn (${error}). Reload the page.` : "";
  }

  // Drawings wait for each other. Each takes the newest figure, so a slow browser skips the stale ones.
  let queue = Promise.resolve();
  function redraw() {
    queue = queue.then(draw).then(() => showProblem(null), showProblem);
  }

  const observer = new ResizeObserver(() => requestAnimationFrame(redraw));
  observer.observe(el);
  model.on("change:spec", redraw);

  return () => {
    removed = true;
    observer.disconnect();
    model.off("change:spec", redraw);
    Plotly?.purge(canvas);
  };
}

export default { render };
