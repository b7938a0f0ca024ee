from safetensors.torch import load_file


def weights_in(path):
    """The network's tensors in a model file, without its LM or its record of training data."""
    tensors = load_file(path)
    return {name: tensors[name] for name in tensors if not name.startswith(("lm/", "record/"))}
