"""Crops of the photographs that come with scikit-image, which credits each in `skimage.data`."""

from collections.abc import Sequence

import numpy as np

SIDE = 224
# No photograph is in both.
CALIBRATION = ("astronaut", "rocket", "immunohistochemistry", "camera", "coins", "grass", "retina")
HELD_OUT = ("chelsea", "coffee", "stereo_motorcycle", "clock", "brick", "hubble_deep_field")

_MEAN, _SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def crops(names: Sequence[str], count: int, size: int = SIDE) -> np.ndarray:
    """Returns uint8 `[count, size, size, 3]` crops. The first of each photograph is centred."""
    from PIL import Image
    from skimage import data

    loaded = (getattr(data, name)() for name in names)
    photographs = [
        Image.fromarray(p[0] if isinstance(p, tuple) else p).convert("RGB") for p in loaded
    ]
    rng, found = np.random.default_rng(0), []
    for index in range(count):
        photograph, is_first = photographs[index % len(names)], index < len(names)
        side = min(photograph.size) * (1 if is_first else rng.uniform(0.4, 1))
        left, top = (np.array(photograph.size) - side) * (0.5 if is_first else rng.random(2))
        found.append(photograph.resize((size, size), box=(left, top, left + side, top + side)))
    return np.array(found)


def normalized(pixels: np.ndarray) -> np.ndarray:
    """Scales pixels by ImageNet's mean and standard deviation."""
    return (pixels / np.float32(255) - _MEAN) / _SPREAD
