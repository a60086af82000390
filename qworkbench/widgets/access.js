// The browser's half of access.py.

const FOLD = ".jupyter-widget-Collapse-header";
const TIP = "qw-tip-";

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

function mend(frame) {
  const each = (selector, act) => frame.querySelectorAll(selector).forEach(act);
  each(".qw-field", (field) => {
    const label = field.querySelector(".widget-label");
    const tip = [...field.classList].find((name) => name.startsWith(TIP));
    if (tip) set(field, { title: decodeURIComponent(tip.slice(TIP.length)) });
    field.querySelectorAll("label [title]").forEach((part) => part.removeAttribute("title")); // they repeat the label
    for (const part of field.querySelectorAll(".noUi-handle, .widget-readout")) {
      set(part, { "aria-label": label.textContent });
    }
    if (field.matches(".widget-toggle-buttons")) set(field, { role: "group", "aria-label": label.textContent });
  });
  each(".widget-toggle-button", (button) => {
    set(button, { "aria-pressed": button.matches(".mod-active") });
    if (!button.title) button.removeAttribute("title"); // an empty one would hide the field's
  });
  each(".qw-step, .qw-chip", (button) => set(button, { "aria-current": button.matches(".qw-current") }));
  each(FOLD, (header) => {
    const open = header.parentElement.matches(".jupyter-widget-Collapse-open");
    set(header, { role: "button", tabindex: 0, "aria-expanded": open, title: open ? "Hide these" : "Show these" });
  });
}

function onKey(event) {
  // JupyterLab would take Enter, the arrows and the letters as commands for the notebook, and move the focus away.
  if (!event.ctrlKey && !event.metaKey && event.key !== "Escape") event.stopPropagation();
  if (event.target.matches(FOLD) && ["Enter", " "].includes(event.key)) {
    event.preventDefault();
    event.target.click();
  }
}

// The second half of a double click would do the work again.
function onClick(event) {
  if (event.detail > 1 && event.target.closest(".jupyter-button:not(.qw-repeats)")) event.stopPropagation();
}

function render({ el }) {
  let frame;
  let waiting = requestAnimationFrame(attach);
  const observer = new MutationObserver(() => {
    cancelAnimationFrame(waiting);
    waiting = requestAnimationFrame(() => mend(frame));
  });

  function attach() {
    frame = el.closest(".qw");
    if (!frame?.isConnected) {
      waiting = requestAnimationFrame(attach);
    } else if (!frame.parentElement.closest(".qw")) { // the outermost frame does it for those inside
      frame.addEventListener("keydown", onKey);
      frame.addEventListener("click", onClick, true);
      observer.observe(frame, { subtree: true, childList: true, attributeFilter: ["class"] });
      mend(frame);
    }
  }

  return () => {
    cancelAnimationFrame(waiting);
    observer.disconnect();
    frame?.removeEventListener("keydown", onKey);
    frame?.removeEventListener("click", onClick, true);
  };
}

export default { render };
