"""The reference implementation of the probability of a word under first-order sources."""

from itertools import product


def enumerate_probability(mixture, word):
    """Sum over every assignment of the word's symbols to sources."""
    total = 0
    for labels in product(range(len(mixture.sources)), repeat=len(word)):
        probability, last = 1, {}
        for index, (label, symbol) in enumerate(zip(labels, word, strict=True)):
            source = mixture.sources[label]
            if symbol not in source.symbols:
                break
            probability *= mixture.switch[labels[index - 1], label] if index else mixture.weights[label]
            row = source.matrix[last[label]] if label in last else source.stationary
            last[label] = source.symbols.index(symbol)
            probability *= row[last[label]]
        else:
            total += probability
    return total
