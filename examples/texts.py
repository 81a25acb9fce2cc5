"""English text of uneven length that needs no download: passages of Python's own manual."""

import random
from pydoc_data.topics import topics


def passages(count, most_words, seed=0):
    words = " ".join(topics.values()).split()
    chance = random.Random(seed)
    starts = [chance.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[at : at + chance.randint(8, most_words)]) for at in starts]
