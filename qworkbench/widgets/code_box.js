// The browser's half of code_box.py.

// navigator.clipboard is missing on a server that is reached by plain HTTP, and in Colab's frames. This works in all.
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  window.addEventListener("copy", fill, true);
  const done = document.execCommand("copy");
  window.removeEventListener("copy", fill, true);
  return done;
}

function render({ model, el }) {
  const add = (tag, properties) => el.appendChild(Object.assign(document.createElement(tag), properties));
  add("div", { className: "qw-label", textContent: model.get("title") });
  const button = add("button", { className: "jupyter-button qw-chip qw-copy", title: "Copy all of these lines" });
  const text = add("pre");

  function draw() {
    button.textContent = "Copy";
    text.innerHTML = model.get("html");
  }

  button.addEventListener("click", () => (button.textContent = copy(model.get("script")) ? "Copied" : "Not copied"));
  model.on("change:html", draw);
  draw();
  return () => model.off("change:html", draw);
}

export default { render };
