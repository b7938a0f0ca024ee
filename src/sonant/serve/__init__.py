"""The server: OpenAI's transcription routes, live audio, a web page and corrections."""
