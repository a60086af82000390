"""A way to bring something into view, since a notebook is often taller than the screen."""

import anywidget


class Anchor(anywidget.AnyWidget):
    """Put it in a box, where it takes no room. `reveal` then scrolls just far enough to show that box."""

    _esm = """
    function render({ model, el }) {
      const reveal = () => el.parentElement?.scrollIntoView({ block: "nearest" });
      const soon = () => setTimeout(reveal, 200); // the box may still be growing
      model.on("msg:custom", soon);
      return () => model.off("msg:custom", soon);
    }
    export default { render };
    """

    def __init__(self) -> None:
        super().__init__(layout={"display": "none"})

    def reveal(self) -> None:
        self.send({})
