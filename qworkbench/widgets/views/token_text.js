// The browser's half of token_text.py. Each token carries its card in a <template>.

function render({ model, el }) {
  const page = el.appendChild(document.createElement("div"));
  const card = el.appendChild(document.createElement("div"));
  card.className = "qw-guesses";
  card.hidden = true;

  function mark() {
    for (const token of page.querySelectorAll("[data-token]")) {
      token.classList.toggle("qw-selected", Number(token.dataset.token) === model.get("selected"));
    }
  }

  function draw() {
    page.innerHTML = model.get("html");
    card.hidden = true;
    mark();
    requestAnimationFrame(skipContext);
  }

  // A long context would fill the box, and hide the tokens that are scored.
  function skipContext() {
    const [box, first] = [page.querySelector(".qw-passage"), page.querySelector(".qw-token")];
    if (first) box.scrollTop = first.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }

  function showCard({ target }) {
    const token = target.closest("[data-token]");
    card.hidden = !token;
    if (!token) return;
    card.replaceChildren(token.querySelector("template").content.cloneNode(true));
    const [box, frame] = [token.getClientRects()[0], el.getBoundingClientRect()];
    card.style.left = `${Math.max(0, Math.min(box.left - frame.left, frame.width - card.offsetWidth))}px`;
    card.style.top = `${box.bottom - frame.top + 6}px`;
  }

  page.addEventListener("mouseover", showCard);
  page.addEventListener("focusin", showCard);
  for (const leaving of ["mouseleave", "focusout"]) page.addEventListener(leaving, () => (card.hidden = true));
  page.addEventListener("click", ({ target }) => {
    const token = target.closest("[data-token]");
    if (token) model.send({ clicked: Number(token.dataset.token) });
    card.hidden = true;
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
