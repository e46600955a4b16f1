"""Real files. These skip where BCTD_SAMPLES is not set."""

import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
from helpers import disagreement, geotiff, labels_of

from bctd_nb import detect
from bctd_nb.data.bands import BAND_SETS
from bctd_nb.data.catalogue import open_dataset
from bctd_nb.data.datasets.xbd import read_buildings, xbd_scenes
from bctd_nb.data.geo.grids import apply
from bctd_nb.data.geo.imagery import open_imagery
from bctd_nb.data.prepare import prepare
from bctd_nb.data.rasters import read_raster
from bctd_nb.data.town import CRS, TRANSFORM
from bctd_nb.errors import InputError
from bctd_nb.experiments.evaluation import evaluate
from bctd_nb.experiments.workspace import Workspace
from bctd_nb.training.metrics import ratios


def test_joplin_runs_as_delivered(samples):
    result = detect(samples / "joplin/pre", samples / "joplin/post", "out", progress=False)
    demolished = result.changes[result.changes["type"] == "demolished"]
    ground = open_imagery(samples / "joplin/pre").footprint
    assert result.changes.crs.to_epsg() == 26915 and result.changes.within(ground.buffer(0.01)).all()
    assert len(demolished) > 3 * (result.changes["type"] == "new").sum()  # it was a tornado

    footprints = geopandas.read_file(samples / "joplin/bldg_polys.gpkg").to_crs(26915).union_all()
    near = demolished[demolished.within(footprints.convex_hull)]
    assert len(near) > 5 and near.intersects(footprints).mean() > 0.7


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("RGB.byte", "too coarse"),
        ("RGBA.uint16", "too coarse"),
        ("all-nodata", "too coarse"),
        ("alpha", "too coarse"),
        ("rotated", "--gsd"),
    ],
)
def test_ordinary_files_are_refused_clearly(name, cause, samples):
    with pytest.raises(InputError, match=f"{name}.tif.*{cause}"):
        labels_of(
            samples / f"geotiffs/{name}.tif", shutil.copyfile(samples / f"geotiffs/{name}.tif", "copy.tif")
        )


@pytest.mark.parametrize("name", ["cogeo", "spacenet_pan"])
def test_a_pasted_street_is_found_in_ordinary_files(name, samples):
    path = samples / f"geotiffs/{name}.tif"
    street = read_raster(samples / "levir-cd/test/B/test_14.png")[400:600, 400:600]
    houses = read_raster(samples / "levir-cd/test/label/test_14.png")[400:600, 400:600, 0] > 0
    with rasterio.open(path) as raster:
        image, place = read_raster(path), {"crs": raster.crs, "transform": raster.transform}
    patch = street if image.shape[-1] == 3 else street.mean(-1, keepdims=True) / street.mean() * image.mean()
    image[300:500, 300:500] = patch
    labels = labels_of(path, geotiff("edited.tif", image, **place))
    assert (labels[300:500, 300:500][houses] & 1).mean() > 0.7
    labels[280:520, 280:520] = 0
    assert (labels % 255 > 0).mean() < 0.001


def test_the_validation_scenes_score_88_and_have_no_seams(samples):
    counts = 0
    for scene in ("test_2", "test_11"):
        before, after, truth = (samples / f"levir-cd/test/{part}/{scene}.png" for part in ("A", "B", "label"))
        whole = labels_of(before, after, gsd=0.5)
        assert whole.shape == (1024, 1024)
        assert disagreement(labels_of(before, after, "small", gsd=0.5, window=256), whole) < 0.01
        counts += evaluate("out", truth).loc[("pixels (pooled)", "change"), ["tp", "fp", "fn"]].to_numpy()
    assert ratios(counts)[1] >= 88


def test_levir_mcd_is_the_data_of_the_committed_records(samples):
    workspace = Workspace("cpu", samples)
    recorded = {
        one.dataset["fingerprint"] for one in workspace.all_records if one.spec["dataset"] == "levir-mcd"
    }
    assert recorded == {workspace.dataset("levir-mcd").fingerprint}


def test_ms_hs_bcd_and_its_traps(samples):
    dataset = prepare("ms-hs-bcd", data="data", source=samples / "ms-hs-bcd")
    assert dataset.fingerprint == open_dataset("ms-hs-bcd", samples, Path("cache")).fingerprint
    for bands in BAND_SETS.values():
        assert {pair.after.shape for pair in dataset.select(bands)} == {(256, 256, len(bands))}
    soft = next(pair for pair in dataset.select(["B8", "red"]) if pair.name == "53_14")
    folder = samples / "ms-hs-bcd"
    assert (soft.change == (read_raster(folder / "01High_Resolution/test/OUT/53_14.png")[..., 0] > 127)).all()
    for band, file in enumerate(["B8", "RGB"]):
        assert (
            soft.before[..., band] == read_raster(folder / f"03MultiSource/test/A/{file}/53_14.png")[..., 0]
        ).all()


def test_the_town_builder_recovers_xbd_s_destroyed_buildings(samples):
    scene, dates = xbd_scenes(samples / "xbd")[0], []
    pair = scene.read("train")
    for year, image, labels in zip((2010, 2011), (pair.before, pair.after), scene.files[2:], strict=True):
        standing = [shape for shape, about in read_buildings(labels) if about.get("subtype") != "destroyed"]
        geopandas.GeoSeries(apply(TRANSFORM, np.array(standing)), crs=CRS).to_crs(4326).to_file(
            f"{year}.geojson"
        )
        dates.append((year, geotiff(f"{year}.tif", image), f"{year}.geojson"))
    splits = prepare("town", "joplin", "data", dates=dates).statistics().values()
    assert sum(split["demolished"] for split in splits) == pytest.approx((pair.change == 2).sum(), rel=0.03)
    assert sum(split["new"] for split in splits) == 0
