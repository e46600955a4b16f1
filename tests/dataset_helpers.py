"""Small datasets on disk, for the tests of datasets."""

from pathlib import Path

import numpy as np
from PIL import Image

from bctd_nb import detect, open_dataset
from bctd_nb.data.pairs import NEW, colour_change
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import make_town, town_pairs
from bctd_nb.inference.onnx_engine import OnnxEngine
from bctd_nb.inference.torch_engine import TorchEngine

PAIRS = list(town_pairs(160, (2, 1, 1)))


def save(
    label=lambda pair: colour_change(pair.change),
    image=lambda image: image,
    place="{split}/{part}/{name}.png",
    parts=("A", "B", "label"),
):
    for pair in PAIRS:
        for part, layer in zip(parts, (image(pair.before), image(pair.after), label(pair)), strict=True):
            path = Path("tiles", place.format(part=part, **vars(pair)))
            path.parent.mkdir(parents=True, exist_ok=True)
            layer.save(path) if isinstance(layer, Image.Image) else write_raster(path, layer)


def load(**options):
    return open_dataset("tiles", "data", "cache", **options)


def by_name(dataset):
    return sorted(dataset, key=lambda pair: pair.name)


def save_flat(folder="tiles", numbers=range(6)):
    """Tiles with no splits. Each holds some change."""
    for number in numbers:
        pair = make_town(number, 160).pair
        change = pair.change.copy()
        change[:8, :8] = NEW
        for part, layer in {"A": pair.before, "B": pair.after, "label": change}.items():
            write_raster(Path(folder, part, f"town-{number}.png"), layer)


def total(dataset, name):
    """The pixels of one class, or the labelled ones, over all splits."""
    return sum(entry.pixels[name] for entry in dataset.entries)


def network_inputs(monkeypatch, before, after, weights, **options):
    """The two 8-bit images (H, W, bands) that `detect` shows the network, for a scene of one window."""
    shown = []

    def watching(predict):
        def watched(engine, before, after, *more, **named):
            shown[:] = [np.moveaxis(date[0], 0, -1) for date in (before, after)]
            return predict(engine, before, after, *more, **named)

        return watched

    with monkeypatch.context() as patch:
        for engine in (TorchEngine, OnnxEngine):
            patch.setattr(engine, "__call__", watching(engine.__call__))
        detect(before, after, "out", weights=weights, window=1024, progress=False, **options)
    return shown
