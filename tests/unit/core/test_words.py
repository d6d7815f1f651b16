import hashlib

import numpy as np

from lit_ppo.envs.spaces.padded_spaces import count_words


def test_the_counts_are_those_that_the_manual_describes():
    """Stored policies, and programs that call an ONNX file, depend on them."""
    features = ["go", "0 go", "left", "2 left", ",", "3 ,", "go", "5 go"]
    slots = [hashlib.sha256(feature.encode()).digest()[-1] for feature in features]
    assert count_words("go left, go", 256).tolist() == np.bincount(slots, minlength=256).tolist()


def test_a_count_stops_at_what_a_byte_holds():
    assert count_words("a " * 300, 4096).max() == 255
