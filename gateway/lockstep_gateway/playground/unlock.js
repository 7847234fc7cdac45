// Asks for the API key while the server wants one.

import { byId } from "./dom.js";

// `onUnlocked` is called when the server accepts a key.
export function askForKeyWhenLocked(api, server, onUnlocked) {
  const [form, field, error] = ["unlock", "key", "key-error"].map(byId);

  server.addEventListener("change", () => {
    const opens = form.hidden && server.state === "locked";
    form.hidden = server.state !== "locked";
    // Someone who is typing must not find the rest of it in the key's field.
    const active = document.activeElement;
    if (opens && !(active.matches(":read-write") && active.value)) field.focus();
  });
  field.addEventListener("input", () => (error.textContent = ""));

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    // A key has no spaces or invisible characters, so these came with the copy, as did a header's scheme.
    const key = field.value.replace(/\p{Cf}/gu, "").trim().replace(/^Bearer\s+/i, "");
    if (!/^[!-~]+$/.test(key)) {
      error.textContent = "A key has only ASCII letters, digits and punctuation, and no spaces.";
      return;
    }
    api.key = key;
    await server.check();
    if (server.state === "locked") {
      error.textContent = "The server did not accept that key.";
    } else {
      field.value = "";
      onUnlocked();
    }
  });
}
