// The browser's half of chat.py: Enter sends, and Shift+Enter starts a new line.

function render({ model, el }) {
  const style = el.appendChild(document.createElement("style"));
  style.textContent = model.get("sheet");

  function onKey(event) {
    const [box, panel] = [event.target, el.closest(".qw")];
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !panel?.contains(box)) return;
    if (!box.matches(".qw-composer textarea")) return;
    event.preventDefault();
    event.stopPropagation();
    if (panel.querySelector(".qw-send").disabled) return;
    // The text goes with the key, since the box's own last update may still be waiting.
    const text = box.value;
    box.value = "";
    box.dispatchEvent(new Event("input", { bubbles: true }));
    model.send({ text });
  }

  model.on("msg:custom", () => el.closest(".qw")?.querySelector(".qw-transcript")?.scrollTo(0, 0));
  window.addEventListener("keydown", onKey, true);
  return () => window.removeEventListener("keydown", onKey, true);
}

export default { render };
