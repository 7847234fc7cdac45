// The message box and the settings, and what is wrong with them. Writes their values into the state.

import { byId, setText } from "./dom.js";

const WORDS = {
  chat: { label: "Message", button: "Send", placeholder: "Send a message" },
  complete: { label: "Text to continue", button: "Complete", placeholder: "Write the start of a text" },
  score: { label: "Text to score", button: "Score", placeholder: "Paste a text to score" },
};
const FIELD_OF_PARAM = { logprobs: "alternatives", top_logprobs: "alternatives", messages: "prompt" };
const touchScreen = matchMedia("(pointer: coarse)");

export class Composer {
  #state;
  #form = byId("ask");
  #fields = this.#form.elements;

  constructor(state, onSend) {
    this.#state = state;
    for (const [name, value] of Object.entries(state.settings)) {
      const field = this.#fields.namedItem(name);
      if (!field) continue;
      field.value = value;
      field.addEventListener("input", () => {
        state.settings[name] = field.value;
        this.clearError();
      });
    }
    this.#fields.prompt.addEventListener("input", () => {
      state.threads[state.mode].draft = this.#fields.prompt.value;
      this.clearError();
    });
    this.#fields.prompt.addEventListener("keydown", (event) => this.#sendOnEnter(event));
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      onSend();
    });
    for (const example of document.querySelectorAll(".example")) {
      example.addEventListener("click", () => this.#useExample(example));
    }
    byId("toggle-settings").addEventListener("click", () => this.showSettings(!byId("settings").matches(".open")));
  }

  render() {
    const { mode, threads } = this.#state;
    const { prompt } = this.#fields;
    setText(byId("send"), WORDS[mode].button);
    prompt.setAttribute("aria-label", WORDS[mode].label);
    prompt.placeholder = WORDS[mode].placeholder;
    if (prompt.value !== threads[mode].draft) prompt.value = threads[mode].draft;
    for (const label of document.querySelectorAll("label.generating")) label.control.disabled = mode === "score";
  }

  // On a touch screen, focus would raise the keyboard over the answer.
  focus() {
    if (!touchScreen.matches) this.#fields.prompt.focus();
  }

  // Only a narrow screen ever hides them.
  showSettings(shown) {
    byId("settings").classList.toggle("open", shown);
    byId("toggle-settings").setAttribute("aria-expanded", shown);
  }

  // The settings as numbers, or null after saying which one is wrong.
  readSettings() {
    const fields = [...byId("settings").querySelectorAll("input:enabled")];
    const wrong = fields.find((field) => !field.validity.valid);
    if (!wrong) return Object.fromEntries(fields.map((it) => [it.name, it.value === "" ? null : it.valueAsNumber]));
    this.showError(wrong.validationMessage, wrong.name);
    return null;
  }

  // `param` is the field at fault, by our name or the server's.
  showError(message, param) {
    this.clearError();
    const field = this.#fields.namedItem(FIELD_OF_PARAM[param] ?? param ?? "");
    const isSetting = byId("settings").contains(field);
    byId("error").textContent = isSetting ? `${field.labels[0].textContent.trim()}: ${message}` : message;
    if (!field) return;
    if (isSetting) this.showSettings(true);
    field.setAttribute("aria-invalid", true);
    field.focus();
  }

  clearError() {
    byId("error").textContent = "";
    for (const field of this.#fields) field.removeAttribute("aria-invalid");
  }

  // It replaces another example, but not what the user has written.
  #useExample(example) {
    const thread = this.#state.threads[this.#state.mode];
    const isExample = [...example.parentElement.children].some((it) => it.textContent === thread.draft);
    thread.draft = thread.draft && !isExample ? `${thread.draft}\n${example.textContent}` : example.textContent;
    this.render();
    this.#fields.prompt.focus();
  }

  #sendOnEnter(event) {
    // Safari ends a composition before its Enter arrives, but gives that the key code 229.
    if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
    const plainEnterSends = this.#state.mode === "chat" && !touchScreen.matches;
    if (event.ctrlKey || event.metaKey || (plainEnterSends && !event.shiftKey)) {
      event.preventDefault();
      this.#form.requestSubmit();
    }
  }
}
