// The browser's half of upload.py.

const PIECE = 3_000_000;

// Colab loses binary buffers.
function inBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    reader.onload = () => resolve(reader.result.split(",").pop());
    reader.readAsDataURL(blob);
  });
}

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: model.get("accept") });
  const button = el.appendChild(document.createElement("button"));
  button.className = "jupyter-widgets jupyter-button widget-button widget-upload";
  const label = () => (button.textContent = model.get("description"));
  model.on("change:description", label);
  label();
  button.title = model.get("tooltip") ?? "";
  button.onclick = () => input.click();

  input.onchange = async () => {
    const [file] = input.files;
    if (!file) return;
    button.disabled = true;
    try {
      model.send({ name: file.name, size: file.size });
      for (let start = 0; start < file.size && file.size <= model.get("limit"); start += PIECE) {
        model.send({ start, piece: await inBase64(file.slice(start, start + PIECE)) });
      }
    } catch {
      model.send({ unreadable: true });
    } finally {
      button.disabled = false;
      input.value = ""; // so that the same file can be chosen again, once it has been mended
    }
  };
}

export default { render };
