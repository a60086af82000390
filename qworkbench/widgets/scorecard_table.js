// The browser's half of scorecard_table.py.

function render({ model, el }) {
  function mark() {
    for (const cell of el.querySelectorAll("[data-cell]")) {
      cell.classList.toggle("qw-chosen", cell.dataset.cell === model.get("selected"));
    }
  }

  function draw() {
    el.innerHTML = model.get("html");
    for (const cell of el.querySelectorAll("[data-cell]")) {
      const button = Object.assign(document.createElement("button"), { title: "Read the evidence" });
      button.append(...cell.childNodes);
      cell.append(button);
    }
    mark();
  }

  el.addEventListener("click", ({ target }) => {
    const cell = target.closest("[data-cell]");
    if (cell) model.send({ clicked: cell.dataset.cell });
  });
  model.on("change:html", draw);
  model.on("change:selected", mark);
  draw();

  return () => {
    model.off("change:html", draw);
    model.off("change:selected", mark);
  };
}

export default { render };
