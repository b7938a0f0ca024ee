"""The server: an OpenAI-compatible API, live streaming, a web page and corrections."""
