"""The OpenAI and Anthropic APIs, monitoring and the live page. `server.HttpListener` is the way in."""
