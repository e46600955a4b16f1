"""What was not seen is never called changed, and neither brightness nor an offset is taken for change."""

import io
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from helpers import disagreement, geotiff, labels_of, sensor, summary_of, tagged
from PIL import Image
from scipy.ndimage import label, map_coordinates, maximum_filter, minimum_filter

from bctd_nb import evaluate
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import CRS, TRANSFORM

ROWS, COLUMNS = np.indices((440, 440))
PATCH = (ROWS >= 100) & (ROWS < 300) & (COLUMNS < 250)
COLLAR = COLUMNS + 0.3 * ROWS < 190


def filled(image, where, value):
    return np.where(where[..., None], value, image).astype(image.dtype)


def declared(how, image):
    """The later date and the options that hide `PATCH` in this way."""
    opacity = ~PATCH * np.uint8(255)
    if how == "cloud":
        return geotiff("after.tif", filled(image, PATCH, 250)), {
            "masks": write_raster(Path("cloud.png"), ~opacity)
        }
    if how == "paletted cloud":
        with rasterio.open(geotiff("cloud.tif", np.uint8(PATCH), photometric="palette"), "r+") as raster:
            raster.write_colormap(1, {0: (255, 255, 255, 255), 1: (0, 0, 0, 255)})
        return geotiff("after.tif", image), {"masks": "cloud.tif"}
    if how == "cloud polygons":
        geopandas.GeoSeries([shapely.box(*TRANSFORM @ (0, 300), *TRANSFORM @ (250, 100))], crs=CRS).to_file(
            "cloud.gpkg"
        )
        return geotiff("after.tif", image), {"masks": "cloud.gpkg"}
    if how == "alpha":
        return geotiff("after.tif", np.dstack([image, opacity])), {}
    if how == "alpha as fifth band":
        path = geotiff("after.tif", np.dstack([image, image[..., 1], opacity]))
        return tagged(path, "red", "green", "blue", "undefined", "alpha"), {}
    if how == "internal mask":
        with rasterio.open(geotiff("after.tif", image), "r+") as raster:
            raster.write_mask(opacity)
        return "after.tif", {}
    if how == "nodata in one band":
        deep = image * np.uint16(16)
        deep[PATCH, 1] = 65535
        return geotiff("after.tif", deep, nodata=65535), {}
    kinds = {
        "nodata": ("uint8", 255),
        "black": ("uint8", 0),
        "nan": ("float32", np.nan),
        "-9999": ("float32", -9999),
        "lowest": ("int16", -32768),
    }
    dtype, value = kinds[how]
    return geotiff(
        "after.tif", filled(image.astype(dtype), PATCH, value), nodata=255 if how == "nodata" else None
    ), {}


@pytest.mark.parametrize(
    "how",
    [
        "nodata",
        "nodata in one band",
        "alpha",
        "alpha as fifth band",
        "internal mask",
        "black",
        "nan",
        "-9999",
        "lowest",
        "cloud",
        "paletted cloud",
        "cloud polygons",
    ],
)
def test_unseen_ground_is_never_demolished(how, files, town, expected):
    after, options = declared(how, town.pair.after)
    labels = labels_of(files[0], after, **options)
    assert ((labels == 255) == PATCH).all()
    patches, count = label(labels == 2)
    assert count and set(patches[town.pair.change == 2]) >= set(range(1, count + 1))  # each is a real loss
    # A roof that the edge cuts in half may be missed. Away from the edge, nothing differs.
    assert disagreement(np.where(maximum_filter(PATCH, 81), 255, labels), expected) < 0.02


def through_jpeg(image):
    stored = io.BytesIO()
    Image.fromarray(image).save(stored, "JPEG", quality=85)
    return np.asarray(Image.open(stored))


COLLARS = {
    "white": lambda image: filled(image, COLLAR, 255),
    "white through JPEG": lambda image: through_jpeg(filled(image, COLLAR, 255)),
    "noisy black through JPEG": lambda image: through_jpeg(
        filled(image, COLLAR, np.random.default_rng(0).integers(6, size=image.shape))
    ),
    "grey": lambda image: filled(image, COLLAR, 128),
    "65535": lambda image: filled(sensor(image), COLLAR, 65535),
    "one": lambda image: filled(sensor(image), COLLAR, 1),
    "9999 in floats": lambda image: filled(image / np.float32(900), COLLAR, 9999),
}


@pytest.mark.parametrize("collar", COLLARS)
@pytest.mark.parametrize("window", [128, None])
def test_an_undeclared_collar_is_not_observed(collar, window, files, town, expected):
    labels = labels_of(files[0], geotiff("after.tif", COLLARS[collar](town.pair.after)), window=window)
    assert (labels[minimum_filter(COLLAR, 5)] == 255).all() and (
        labels[~maximum_filter(COLLAR, 21)] != 255
    ).all()
    assert disagreement(np.where(maximum_filter(COLLAR, 81), 255, labels), expected) < 0.12


@pytest.mark.parametrize("with_collar", [False, True])
def test_a_white_roof_at_the_edge_is_still_a_roof(with_collar, files, town):
    image = filled(town.pair.after, COLLAR & with_collar, 255)
    image[:70, 330:] = 255  # in the very corner
    assert (labels_of(files[0], geotiff("after.tif", image))[:70, 330:] != 255).all()


def test_dark_water_along_the_edge_is_observed(files, town):
    water = np.random.default_rng(0).integers(8, 14, size=town.pair.after.shape)
    assert (labels_of(files[0], geotiff("after.tif", filled(town.pair.after, COLLAR, water))) != 255).all()


@pytest.mark.parametrize(
    "light", [lambda image: 0.35 * image + 135, lambda image: 0.3 * image], ids=["haze", "gloom"]
)
def test_lost_contrast_is_restored(light, files, town, expected):
    assert (
        disagreement(
            labels_of(files[0], geotiff("after.tif", light(town.pair.after).astype(np.uint8))), expected
        )
        < 0.12
    )
    assert "contrast was raised" in summary_of()["notes"][0]


def test_light_alone_is_not_change(files, town):
    lit = (255 * (town.pair.before / 255) ** 0.7 * np.linspace(0.7, 1.1, 440)[:, None, None]).clip(0, 255)
    assert (labels_of(files[0], geotiff("lit.tif", lit.astype(np.uint8))) > 0).mean() < 0.001


def test_a_bright_cloud_does_not_darken_sensor_data(files, town):
    clear = labels_of(files[0], geotiff("clear.tif", sensor(town.pair.after)))
    cloud = np.hypot(ROWS - 110, COLUMNS - 110) < 100
    cloudy = labels_of(
        files[0], geotiff("cloudy.tif", filled(sensor(town.pair.after), cloud, 12_000 + ROWS[..., None]))
    )
    assert disagreement(np.where(maximum_filter(cloud, 61), 255, cloudy), clear) < 0.05


def test_a_mosaic_that_is_nearly_all_nodata_is_scaled_on_its_one_tile(town):
    for name in ("before", "after"):
        image = sensor(getattr(town.pair, name)[:256, :256])
        geotiff(f"{name}.tif", image)
        for number in range(65):
            transform = TRANSFORM @ Affine.translation(256 * ((number - 33) % 9), 256 * ((number - 33) // 9))
            geotiff(
                f"{name}/{number:02}.tif",
                image * (number == 33),
                transform=transform,
                nodata=0,
                compress="deflate",
            )
    labels_of("before", "after", "sparse")
    labels_of("before.tif", "after.tif", "single")
    assert (
        summary_of("sparse")["counts"] == summary_of("single")["counts"]
        and summary_of("single")["counts"]["new"]
    )


@pytest.mark.parametrize(("east", "north"), [(4, 2.5), (-14, 14)])
def test_an_offset_is_corrected_and_reported(east, north, files, town, expected):
    moved = geotiff("moved.tif", town.pair.after, transform=Affine.translation(east, north) @ TRANSFORM)
    labels, summary = labels_of(files[0], moved), summary_of()
    measured = np.array([summary["shift"]["right_m"], summary["shift"]["down_m"]])
    assert measured == pytest.approx((east, -north), abs=0.5)  # the shadows move too, by less than a pixel
    assert summary["shift"]["corrected"] and "was moved by" in summary["notes"][0]
    overlap = np.s_[: -int(2 * north), max(0, int(2 * east)) : 440 + min(0, int(2 * east))]
    right, down = np.round(2 * ((east, -north) - measured)).astype(int)
    dates = {"before": town.pair.before, "after": np.roll(town.pair.after, (down, right), (0, 1))}
    aligned = (geotiff(f"{name}.tif", image[overlap]) for name, image in dates.items())
    assert disagreement(labels, labels_of(*aligned, "aligned")) < 0.002


def test_an_offset_that_varies_makes_no_house_new(files, town):
    places = [ROWS + 14 * np.sin(COLUMNS / 90), COLUMNS + 12 * (ROWS / 220 - 1)]
    bent = np.dstack(
        [map_coordinates(band, places, mode="nearest") for band in town.pair.before.transpose(2, 0, 1)]
    )
    labels = labels_of(geotiff("bent.tif", bent), files[1])
    scores = evaluate("out", geotiff("truth.tif", town.pair.change))
    assert scores.loc[("buildings", "mean"), "f1"] > 95 and summary_of()["shift"]["varies"]
    lasting = (town.pair.buildings_before & town.pair.buildings_after) == 1
    assert (labels[lasting] % 255 > 0).mean() < 0.005


def test_only_a_pair_that_cannot_be_matched_gets_a_warning(files, clean):
    assert clean.summary["notes"] == []
    noise = np.random.default_rng(0).integers(20, 200, (440, 440, 3), dtype=np.uint8)
    labels_of(files[0], geotiff("noise.tif", noise))
    assert "too little in common" in summary_of()["notes"][0] and not summary_of()["shift"]["corrected"]
