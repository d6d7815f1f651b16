"""Text as counts of hashed words, which needs no vocabulary and cuts nothing off."""

import hashlib
import re
from functools import lru_cache

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

WORDS = "@words"  # the one key of the Dict that stands for a text
FEWEST_SLOTS, MOST_SLOTS = 256, 4096


def words_space(text: Space) -> Dict:
    """Return a space with two slots for each character that the text may have. MiniGrid's mission sets no limit."""
    slots = min(max(2 * getattr(text, "max_length", 0), FEWEST_SLOTS), MOST_SLOTS)
    return Dict({WORDS: Box(0, 255, (slots,), np.uint8)})


def is_words(space: Space) -> bool:
    return isinstance(space, Dict) and WORDS in space.spaces


@lru_cache(maxsize=1024)  # a goal stays the same for a whole episode
def count_words(text: str, slots: int) -> np.ndarray:
    """Count each word twice: alone, and together with its position. A punctuation mark is a word too."""
    counts = np.zeros(slots, int)
    for position, word in enumerate(re.findall(r"\w+|\W", text)):
        if word != " ":
            counts[_slot(word, slots)] += 1
            counts[_slot(f"{position} {word}", slots)] += 1
    return counts.clip(max=255).astype(np.uint8)


def _slot(feature: str, slots: int) -> int:
    return int.from_bytes(hashlib.sha256(feature.encode(errors="replace")).digest()) % slots
