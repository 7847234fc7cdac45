// The gateway's HTTP API. Paths are relative, so the page also works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Api {
  // Kept in this page's memory and nowhere else.
  key = "";

  async get(path) {
    return (await this.#fetch(path, {})).json();
  }

  // Yields a stream's chunks.
  async *stream(path, body, signal) {
    const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
    const response = await this.#fetch(path, options);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const events = (pending + read.value).split("\n\n");
      pending = events.pop();
      for (const event of events) {
        const data = event.slice("data: ".length);
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new ApiError(chunk.error.message);
        yield chunk;
      }
    }
    throw new ApiError("The stream broke off.");
  }

  async #fetch(path, options) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new ApiError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
  }
}
