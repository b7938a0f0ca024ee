"""Pairing each letter of a word with the few phones that it stands for."""

from sonant.kernels.compiling import Array, compiled, inlined


@inlined
def _cell(table: Array, letter: int, chunk: int) -> int:
    return (letter * 1_000_003 + chunk) * -0x61C8864680B583EB >> 32 & len(table) - 1


@compiled
def pair_letters(
    letters: Array,  # Every word's, end to end.
    chunks: Array,  # (phones + 1, widest + 1): a number for the phones that start at each place
    bounds: Array,  # (words + 1, 2): where each word's letters and phones begin
    weights: Array,  # A hashed table over (letter, chunk), to which `counts` is the successor.
    priors: Array,  # By the length of a chunk.
    lattice: Array,  # (2, longest word + 1, most phones + 1), to work in
    counts: Array,
    chosen: Array,  # For each letter, its likeliest chunk.
) -> None:
    """One step of expectation-maximisation, by the forward-backward algorithm."""
    forward, backward = lattice[0], lattice[1]
    for word in range(len(bounds) - 1):
        letter, phone = bounds[word, 0], bounds[word, 1]
        height, width = bounds[word + 1, 0] - letter, bounds[word + 1, 1] - phone
        for i in range(height + 1):
            for j in range(width + 1):
                forward[i, j], backward[i, j] = i == j == 0, i == height and j == width
        for i in range(height - 1, -1, -1):
            for j in range(width + 1):
                for n in range(min(len(priors), width - j + 1)):
                    cell = _cell(weights, letters[letter + i], chunks[phone + j, n])
                    backward[i, j] += priors[n] * weights[cell] * backward[i + 1, j + n]
        place = 0
        for i in range(height):
            best, length = -1.0, 0
            for j in range(width + 1):
                for n in range(min(len(priors), width - j + 1) if forward[i, j] else 0):
                    cell = _cell(weights, letters[letter + i], chunks[phone + j, n])
                    reach = forward[i, j] * priors[n] * weights[cell]
                    forward[i + 1, j + n] += reach
                    counts[cell] += reach * backward[i + 1, j + n] / (backward[0, 0] + 1e-300)
                    if j == place and reach * backward[i + 1, j + n] > best:
                        best, length = reach * backward[i + 1, j + n], n
            chosen[letter + i], place = chunks[phone + place, length], place + length
