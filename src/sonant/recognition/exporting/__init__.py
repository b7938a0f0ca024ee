"""Writing a model for other programs: as ONNX graphs, or as a folder for `transformers`."""
