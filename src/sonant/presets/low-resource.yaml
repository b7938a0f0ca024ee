# For an hour or two of a new language: a small new encoder on top of multilingual Whisper's.
extends: ctc
init: {model: "hf:openai/whisper-small"}
model:
  encoder: {layers: 10, mix: [6, 8, 10], top: lean}
