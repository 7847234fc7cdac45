// Why a request did not finish, in plain words: {kind, words, detail}.
// The words stay beside an answer after the cause has passed, so they are in the past tense.

import { ApiError, ConnectionError } from "./api.js";

const WORDS = {
  stopped: "You stopped this request.",
  reloaded: "The page was reloaded during this request.",
  unreachable: "The server could not be reached.",
  lost: "The connection to the server was lost.",
  unavailable: "The server was starting, shutting down, or had lost its model.",
  changed: "The server's model changed, or its services did not match.",
  key: "The server asked for its API key.",
  busy: "The server was too busy to take this request.",
  timeout: "The request ran past the server's time limit.",
  refused: "The server refused this request.",
  failed: "The server failed on this request.",
  unreadable: "The page could not read the server's reply.",
};
const KIND_OF_CODE = {
  overloaded: "busy",
  service_unavailable: "unavailable",
  service_mismatch: "changed",
  service_unauthenticated: "failed",
  deadline_exceeded: "timeout",
};
const KIND_OF_STATUS = {
  400: "refused",
  401: "key",
  413: "refused",
  429: "busy",
  502: "unreachable",
  503: "unavailable",
  504: "timeout",
};

export const failure = (kind, detail = "") => ({ kind, words: WORDS[kind], detail });

export function explain(error, { midAnswer = false } = {}) {
  if (error instanceof ConnectionError) return failure(midAnswer ? "lost" : "unreachable");
  if (!(error instanceof ApiError)) return failure("unreadable", String(error));
  const kind = KIND_OF_CODE[error.code] ?? KIND_OF_STATUS[error.status] ?? "failed";
  if (kind === "key") return failure(kind);
  const inLog = kind === "failed" && error.requestId ? ` Request id: ${error.requestId}` : "";
  return failure(kind, error.message + inLog);
}
