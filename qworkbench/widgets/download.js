// The browser's half of download.py.

function saveAs(href, name) {
  const link = document.body.appendChild(Object.assign(document.createElement("a"), { href, download: name }));
  link.click();
  link.remove();
}

async function addressOnServer(route) {
  const config = document.getElementById("jupyter-config-data");
  if (!config) return null;
  const address = new URL(JSON.parse(config.textContent).baseUrl + route, location.href);
  const reply = await fetch(address, { method: "HEAD", redirect: "manual" }).catch(() => null);
  return reply?.ok ? address.href : null;
}

function ask(model, question) {
  return new Promise((resolve, reject) => {
    function hear(answer) {
      if (answer.start) return;
      model.off("msg:custom", hear);
      answer.failed ? reject(answer.failed) : resolve(answer.piece);
    }
    model.on("msg:custom", hear);
    model.send(question);
  });
}

// A browser keeps a large Blob on its disk.
async function addressOfCopy(model, route, tell) {
  const parts = [];
  for (let piece; (piece = await ask(model, { route, first: !parts.length })) !== null; ) {
    parts.push(new Blob([Uint8Array.from(atob(piece), (letter) => letter.charCodeAt(0))]));
    tell(`Fetching: ${parts.length} MB`);
  }
  const address = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  setTimeout(() => URL.revokeObjectURL(address), 600_000);
  return address;
}

// A widget may be on the page twice, and must download once.
const busy = new Set();

function render({ model, el }) {
  const button = el.appendChild(document.createElement("button"));

  function draw() {
    button.className = `jupyter-widgets jupyter-button widget-button ${model.get("styles")}`;
    button.textContent = model.get("description");
    button.title = model.get("tip");
    button.disabled = model.get("disabled");
  }

  async function download(route, name) {
    if (busy.has(route)) return;
    busy.add(route);
    try {
      const tell = (words) => (button.textContent = words);
      saveAs((await addressOnServer(route)) ?? (await addressOfCopy(model, route, tell)), name);
      draw();
    } catch (reason) {
      button.textContent = `Not downloaded: ${reason}`;
    } finally {
      setTimeout(() => busy.delete(route), 500); // the second half of a double click
    }
  }

  button.onclick = () => download(model.get("route"), model.get("file_name"));
  model.on("msg:custom", (message) => message.start && download(message.start, message.name));
  for (const name of ["description", "tip", "styles", "disabled", "route"]) model.on(`change:${name}`, draw);
  draw();
}

export default { render };
