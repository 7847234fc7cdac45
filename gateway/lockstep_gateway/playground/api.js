// The gateway's HTTP API. Paths are relative, so the page also works behind a proxy's prefix.

// `status` is missing for an error event in a stream, and `code` for a proxy's own error page.
export class ApiError extends Error {
  constructor({ message, code, param, status, requestId }) {
    super(message);
    Object.assign(this, { code, param, status, requestId });
  }
}

// No reply came, or it broke off, or it was not the gateway's.
export class ConnectionError extends Error {}

export class Api {
  // Kept in this page's memory and nowhere else.
  key = "";

  // A GET, or a POST if there is a body.
  async json(path, { body, signal }) {
    const response = await this.#fetch(path, body, signal);
    return overNetwork(response.json());
  }

  // Yields a stream's chunks.
  async *stream(path, body, signal) {
    const response = await this.#fetch(path, { ...body, stream: true }, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    try {
      for (;;) {
        const { done, value } = await overNetwork(reader.read());
        if (done) throw new ConnectionError();
        const lines = value.split("\n");
        lines[0] = pending + lines[0];
        pending = lines.pop();
        for (const line of lines.filter((it) => it.startsWith("data:"))) {
          const data = line.slice("data:".length).trim();
          if (data === "[DONE]") return;
          const chunk = JSON.parse(data);
          if (chunk.error) throw new ApiError({ ...chunk.error, requestId: response.headers.get("x-request-id") });
          yield chunk;
        }
      }
    } finally {
      // If the caller leaves early, closing the connection stops the server's work.
      reader.cancel().catch(() => {});
    }
  }

  async #fetch(path, body, signal) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
    const response = await overNetwork(fetch(path, options));
    if (response.ok) return response;
    const { status } = response;
    const reply = await response.json().catch(() => null);
    const requestId = response.headers.get("x-request-id");
    throw new ApiError({ message: `HTTP ${status}`, ...reply?.error, status, requestId });
  }
}

// Each browser has its own words for a failed connection, and none of them helps a reader.
function overNetwork(promise) {
  return promise.catch((cause) => {
    throw new ConnectionError("", { cause });
  });
}
