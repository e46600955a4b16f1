import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.warp import Resampling, calculate_default_transform, reproject

from bctd_nb import detect
from bctd_nb.cli import main
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.data.town import CRS, TRANSFORM

ROOT = Path(__file__).parents[1]
BCTD = [sys.executable, "-m", "bctd_nb.cli"]


def geotiff(name, image, **profile):
    return write_raster(Path(name), image, **{"crs": CRS, "transform": TRANSFORM} | profile)


def reprojected(path, crs, factor=1.0):
    """A copy in another CRS, with pixels `factor` times smaller and nodata around it."""
    with rasterio.open(path) as source:
        transform, width, height = calculate_default_transform(
            source.crs, crs, *source.shape[::-1], *source.bounds
        )
        transform @= transform.scale(1 / factor)
        bands = np.zeros((source.count, round(height * factor), round(width * factor)), source.dtypes[0])
        places = {
            "src_crs": source.crs,
            "src_transform": source.transform,
            "dst_crs": crs,
            "dst_transform": transform,
        }
        reproject(source.read(), bands, resampling=Resampling.cubic, **places)
    return geotiff(f"moved-{path.name}", np.moveaxis(bands, 0, -1), crs=crs, transform=transform, nodata=0)


def labels_of(before, after, out="out", **options):
    return read_raster(detect(before, after, out, progress=False, **options).folder / "change.tif")[..., 0]


def disagreement(labels, expected):
    """Differing pixels where both were observed, as a share of the expected changed ones."""
    observed = (labels != 255) & (expected != 255)
    return np.count_nonzero((labels != expected) & observed) / np.count_nonzero(expected[observed])


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.02)


def kill_when(condition, *arguments):
    """Start a command, and kill it without warning as soon as the condition holds."""
    process = subprocess.Popen([*BCTD, *map(str, arguments)], stdout=subprocess.DEVNULL)
    try:
        wait_until(condition, process)
    finally:
        process.kill()
        process.wait()


def summary_of(out="out"):
    return json.loads(Path(out, "summary.json").read_text(encoding="utf-8"))


def tagged(path, *colours):
    with rasterio.open(path, "r+") as raster:
        raster.colorinterp = [ColorInterp[colour] for colour in colours]
    return path


def sensor(image):
    """Twelve-bit data with every level in use, so that it cannot be taken for a widened picture."""
    noise = np.random.default_rng(0).integers(7, size=image.shape)
    return (300 + 7 * image.astype(int) + noise).astype(np.uint16)


def refusal(capsys, *arguments):
    """The one message with which the command line refuses these arguments."""
    assert main(list(map(str, arguments))) == 1
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message.splitlines()[-1]
