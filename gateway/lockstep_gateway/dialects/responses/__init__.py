"""OpenAI's Responses API, without its server-side state and hosted tools."""
