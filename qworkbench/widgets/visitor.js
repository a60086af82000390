// The browser's half of visitor.py. A cookie outlasts a change of the app's port, which local storage would not.

const YEAR = 365 * 24 * 3600;

function render({ model }) {
  if (!model.get("wanted")) return;
  const fresh = [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0"));
  const secret = document.cookie.match(/(?:^|; )qworkbench-visitor=([0-9a-f]{32})(?:;|$)/)?.[1] ?? fresh.join("");
  document.cookie = `qworkbench-visitor=${secret}; path=/; max-age=${YEAR}; samesite=strict`;
  model.send({ secret });
}

export default { render };
