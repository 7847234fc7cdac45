// Says how the server is, in the header and above the message box.

import { byId, setText } from "./dom.js";

const LABELS = {
  connecting: "Connecting…",
  ready: "Connected",
  locked: "Needs a key",
  unreachable: "Reconnecting…",
  unavailable: "Not ready",
};

export function renderStatus(server, { mode, isSaved }) {
  setText(byId("model"), server.model ?? "");
  byId("model").title = server.model ? `${server.model}, with a context of ${server.contextLength} tokens` : "";
  setText(byId("state"), LABELS[server.state]);
  byId("server").dataset.state = server.state;
  byId("no-chat").hidden = server.canChat;
  setText(byId("notice"), notice(server, mode, isSaved));
}

function notice({ state, detail, canChat }, mode, isSaved) {
  if (state === "unreachable") return "The server is not answering. The page will reconnect when it is back.";
  if (state === "unavailable") return `The server is not ready. The page will reconnect when it is. ${detail}`;
  if (mode === "chat" && !canChat) {
    return "This model has no chat template. Use Complete, or start the server with --chat-template.";
  }
  return isSaved ? "" : "The browser has no room to keep this page's text, so a reload would lose it.";
}
