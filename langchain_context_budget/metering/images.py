"""Each provider's rule for the tokens in an image. All take `width, height, detail` last."""

from math import ceil, floor, sqrt


def tiles(base: int, tile: int, width: int, height: int, detail: str) -> int:
    """OpenAI: 512-pixel tiles, after fitting 2,048 on the long side and 768 on the short."""
    if detail == "low":
        return base
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return base + tile * ceil(round(width * scale) / 512) * ceil(round(height * scale) / 512)


def patches(side: int, most: int, each: float, width: int, height: int, detail: str) -> int:
    """Square patches, with the image shrunk until there are no more than `most`."""
    count = ceil(width / side) * ceil(height / side)
    if count > most:
        across = max(floor(sqrt(most * width / height)), 1)
        count = min(across * ceil(across * height / width), most)
    return ceil(count * each)


def open_model(width: int, height: int, detail: str) -> int:
    """On the high side of open models, many of which charge a full tile for any image."""
    return max(patches(16, 3_000, 1, width, height, detail), 729)


def flat(tokens: int, width: int, height: int, detail: str) -> int:
    """The same price at any size."""
    return tokens


def crops(width: int, height: int, detail: str) -> int:
    """Gemini 2.0: the whole image, and if it is large, square crops of it as well."""
    if max(width, height) <= 384:
        return 258
    side = min(max(min(width, height) / 1.5, 256), 768)
    return 258 * (1 + min(ceil(width / side) * ceil(height / side), 12))
