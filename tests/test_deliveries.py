"""Imagery as people deliver it: each form must give the clean pair's result, or a clear refusal."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from helpers import disagreement, geotiff, labels_of, refusal, reprojected, sensor, summary_of, tagged
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS as ReferenceSystem
from rasterio.rpc import RPC

from bctd_nb import detect, evaluate
from bctd_nb.cli import main
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import CRS, TRANSFORM
from bctd_nb.errors import InputError


def hot_pixel(image):
    image = image * np.uint16(16)
    image[5, 5] = 65535
    return geotiff("after.tif", image)


def vrt(source, name="after.vrt"):
    rasterio.shutil.copy(source, name, "VRT")
    return name


def stale_overviews(image):
    with rasterio.open(
        geotiff(
            "fine.tif", 0 * image.repeat(2, 0).repeat(2, 1) + 90, transform=TRANSFORM @ Affine.scale(0.5)
        ),
        "r+",
    ) as raster:
        raster.build_overviews([2, 4])
    with rasterio.open("fine.tif", "r+") as raster:
        raster.write(image.repeat(2, 0).repeat(2, 1).transpose(2, 0, 1))
    return vrt("fine.tif")


def tiles(image, place="tiles/{top}_{left}.TIF"):
    for top, left in [(0, 0), (0, 190), (230, 0), (230, 190)]:  # overlapping a little
        transform = TRANSFORM @ Affine.translation(left, top)
        geotiff(
            place.format(top=top, left=left), image[top : top + 250, left : left + 250], transform=transform
        )
    Path("tiles/.DS_Store").touch()
    Path("tiles/readme.txt").touch()
    return "tiles"


def band_files(image, names, suffix="tif"):
    for band, name in enumerate(names):
        geotiff(f"bands/{name}.{suffix}", image[..., band % 3])
    return "bands"


def sentinel_names(image):
    band_files(image, ["T33_B04", "T33_B03", "T33_B02", "T33_B08"])
    geotiff("bands/T33_B11.tif", image[::2, ::2, 0], transform=TRANSFORM @ Affine.scale(2))
    return "bands"


def world_file(image):
    Image.fromarray(image).save("after.png")
    Path("after.pgw").write_text(f"0.5\n0\n0\n-0.5\n{TRANSFORM.c + 0.25}\n{TRANSFORM.f - 0.25}\n")
    Path("after.prj").write_text(ReferenceSystem.from_string(CRS).to_wkt(version="WKT1_ESRI"))
    return "after.png"


def control_points(image, bend=0):
    places = [(row, column) for row in (0, 220, 440) for column in (0, 220, 440)]
    points = [
        GroundControlPoint(row, column + bend * (row == 220), *TRANSFORM @ (column, row))
        for row, column in places
    ]
    return geotiff("after.tif", image, transform=None, gcps=points)


def zipped(*names):
    with zipfile.ZipFile("after.zip", "w") as archive:
        for name in names:
            archive.write(name, f"delivery/{Path(name).name}")
    return "after.zip"


def infrared_fourth(image):
    infrared = image[..., 1].copy()
    infrared[100:300, 100:300] = 0  # dark water
    return geotiff("after.tif", np.dstack([image, infrared]))


def overlapping_collars(image):
    for name, collar in {"a": np.s_[:, 300:], "b": np.s_[:, :140]}.items():
        scene = image.copy()
        scene[collar] = 255
        geotiff(f"scenes/{name}.tif", scene)
    return "scenes"


DELIVERIES = {
    "16-bit": lambda image: geotiff("after.tif", image * np.uint16(257)),
    "12-bit with a hot pixel": hot_pixel,
    "float": lambda image: geotiff("after.tif", image / np.float32(255)),
    "BGR": lambda image: tagged(geotiff("after.tif", image[..., ::-1]), "blue", "green", "red"),
    "RGBA": lambda image: geotiff("after.tif", np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])),
    "near-infrared taken for alpha": infrared_fourth,
    "south up": lambda image: geotiff(
        "after.tif", image[::-1], transform=TRANSFORM @ Affine(1, 0, 0, 0, -1, 440)
    ),
    "VRT": lambda image: vrt(geotiff("source.tif", image)),
    "VRT over stale overviews": stale_overviews,
    "tiles": tiles,
    "tiles in subfolders": lambda image: tiles(image, "tiles/{top}/part {left}/image.tif"),
    "scenes with collars that overlap": overlapping_collars,
    "a file per band": lambda image: band_files(image, ["x_Red", "x_GREEN", "x_blue", "x_nir"]),
    "Sentinel's names at two resolutions": sentinel_names,
    "a list of band files": lambda image: [
        geotiff(f"{name}.tif", image[..., band]) for band, name in enumerate("rgb")
    ],
    "world file": world_file,
    "world file in a zip": lambda image: zipped(world_file(image), "after.pgw", "after.prj"),
    "control points": control_points,
    "zip": lambda image: zipped(geotiff("after.tif", image)),
    "/vsizip": lambda image: f"/vsizip/{Path(zipped(geotiff('a.tif', image))).absolute()}/delivery/a.tif",
    "zip://": lambda image: f"zip://{Path(zipped(geotiff('a.tif', image))).absolute()}!delivery/a.tif",
    "subdataset": lambda image: f"GTIFF_DIR:1:{geotiff('after.tif', image).absolute()}",
}


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_other_deliveries_give_the_same_result(delivery, files, town, expected):
    labels = labels_of(files[0], DELIVERIES[delivery](town.pair.after))
    assert (labels != 255).all() and disagreement(labels, expected) < 0.002


def test_control_points_that_bend_the_image(files, town, expected):
    assert disagreement(labels_of(files[0], control_points(town.pair.after, bend=1)), expected) < 0.15


RANGE_SERVER = """
import http.server, sys
content = open(sys.argv[1], "rb").read()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/after.tif?"):
            return self.send_error(404)
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(content)}")[6:].split("-"))
        part = content[first : last + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
        self.send_header("Content-Length", len(part))
        self.end_headers()
        self.wfile.write(part if self.command == "GET" else b"")
    do_HEAD = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_a_url_is_read_and_its_signature_is_kept_out_of_the_outputs(files, expected):
    command = [sys.executable, "-c", RANGE_SERVER, files[1]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = f"http://127.0.0.1:{server.stdout.readline().strip()}/after.tif?signature=secret"
            assert (labels_of(files[0], url) == expected).all()
        finally:
            server.kill()
    assert not any(b"secret" in path.read_bytes() for path in Path("out").iterdir())


EXTRAS = {
    "0_0_udm2.tif (a mask)": lambda name, image: geotiff(name, image[:250, :250] // 128),
    "other.tif (a mask)": lambda name, image: geotiff(name, image[:250, :250, 0] // 128),
    "zz.tif (a preview)": lambda name, image: geotiff(
        name, image[::8, ::8], transform=TRANSFORM @ Affine.scale(8)
    ),
    "small.jpg (not georeferenced)": lambda name, image: Image.fromarray(image[::4, ::4]).save(name),
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_what_is_not_imagery_is_left_out_and_named(extra, files, town, expected):
    folder = tiles(town.pair.after)
    EXTRAS[extra](f"{folder}/{extra.split()[0]}", town.pair.after)
    assert (labels_of(files[0], folder) == expected).all()
    assert summary_of()["notes"] == [f"Left out of tiles: {extra}."]


def test_bands_can_be_numbered(files, town, expected):
    five = geotiff("five.tif", town.pair.after[..., [0, 2, 1, 0, 0]].astype(np.uint16))
    numbered = band_files(town.pair.after[..., ::-1], ["band1", "band2", "band3"])
    for ambiguous, bands in [(five, "1,2,3/4,3,2"), (numbered, "1,2,3/3,2,1")]:
        with pytest.raises(InputError, match=r"has [35] bands.*--bands"):
            labels_of(files[0], ambiguous)
        assert (labels_of(files[0], ambiguous, bands=bands) == expected).all()


@pytest.mark.parametrize("depth", [np.asarray, sensor])
def test_false_colour_is_refused_unless_its_bands_are_known(depth, files, town, expected):
    red, green, blue = np.moveaxis(town.pair.after.astype(int), -1, 0)
    infrared = np.clip(red + 4 * np.maximum(2 * green - red - blue, 0), 0, 255)
    path = geotiff("after.tif", depth(np.dstack([infrared, red, green]).astype(np.uint8)))
    with pytest.raises(InputError, match=r"infrared.*--bands 2,3,3"):
        labels_of(files[0], path)
    numbered = labels_of(files[0], path, bands="1,2,3/2,3,3")
    with rasterio.open(path, "r+") as raster:
        raster.descriptions = "NIR", "Red", "Green"
    assert (labels_of(files[0], path) == numbered).all() and disagreement(numbered, expected) < 0.2


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pictures_need_a_scale(suffix, town, clean):
    for name in ("before", "after"):
        Image.fromarray(getattr(town.pair, name)).save(f"{name}.{suffix}", quality=97)
    with pytest.raises(InputError, match="--gsd"):
        labels_of(f"before.{suffix}", f"after.{suffix}")
    result = detect(f"before.{suffix}", f"after.{suffix}", "out", gsd=0.5, progress=False)
    assert result.summary["areas_m2"] == pytest.approx(clean.summary["areas_m2"], rel=0.1, abs=20)
    scores = evaluate("out", write_raster(Path("truth.png"), town.pair.change))
    assert scores.loc[("buildings", "mean"), "f1"] > 80


@pytest.mark.parametrize(("crs", "factor"), [(4326, 1.3), (3857, 1), (32632, 2.5)])
def test_any_crs_and_resolution(crs, factor, files, clean, expected):
    assert disagreement(labels_of(files[0], reprojected(files[1], crs, factor)), expected) < 0.15
    earlier = reprojected(files[0], crs, factor)
    result = detect(earlier, files[1], "other", progress=False)
    assert result.changes.crs.to_epsg() == crs
    assert result.changes.area_m2.sum() == pytest.approx(clean.changes.area_m2.sum(), rel=0.1)
    assert evaluate("other", clean.folder / "changes.gpkg").loc[("buildings", "mean"), "f1"] > 85
    with rasterio.open("other/change.tif") as raster, rasterio.open(earlier) as source:
        offset = ~source.transform @ raster.transform
    assert offset.almost_equals(Affine.translation(round(offset.c), round(offset.f)), 1e-4)


@pytest.mark.parametrize(("side", "gsd"), [(256, 0.25), (255, 0.25), (301, 0.3), (100, 0.13), (77, 0.8)])
def test_a_resampled_scene_is_observed_to_its_last_pixel(side, gsd, town):
    transform = TRANSFORM @ Affine.scale(gsd / 0.5)
    dates = [
        geotiff(f"{name}.tif", getattr(town.pair, name)[:side, :side], transform=transform)
        for name in ("before", "after")
    ]
    labels = labels_of(*dates)
    assert labels.shape == (side, side) and (labels != 255).all()


def truncated(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])
    return path


def rpc_only(image):
    ratio = {
        f"{axis}_{part}_coeff": [1.0] + [0.0] * 19 for axis in ("line", "samp") for part in ("num", "den")
    }
    scales = {
        f"{axis}_{part}": 1.0
        for axis in ("height", "lat", "long", "line", "samp")
        for part in ("off", "scale")
    }
    return write_raster(Path("bad.tif"), image, rpcs=RPC(**ratio, **scales))


def two_types(image):
    tiles(image)
    geotiff("tiles/0_0.TIF", sensor(image[:250, :250]))
    return shutil.move("tiles", "bad.tiles")


REFUSALS = {
    "do not overlap": lambda image: geotiff(
        "bad.tif", image, transform=Affine.translation(9000, 0) @ TRANSFORM
    ),
    "do not overlap.": lambda image: geotiff("bad.tif", image, crs="EPSG:32760"),
    "truncated": lambda image: truncated(geotiff("bad.tif", image)),
    "truncated,": lambda image: truncated(geotiff("bad.jpg", image)),
    "too coarse": lambda image: geotiff("bad.tif", image, transform=TRANSFORM @ Affine.scale(20)),
    "--weights ms-hs-bcd": lambda image: geotiff("bad.tif", image, transform=TRANSFORM @ Affine.scale(5)),
    "has 2 bands": lambda image: geotiff("bad.tif", image[..., :2]),
    "has no CRS": lambda image: write_raster(Path("bad.png"), image),
    "all nodata": lambda image: geotiff("bad.tif", 0 * image, nodata=0),
    "no such file": lambda image: "bad.tif",
    "Orthorectify": rpc_only,
    "one type per date": two_types,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_message_and_loses_nothing(cause, files, town, clean, capsys):
    shutil.copytree(clean.folder, "out")
    message = refusal(capsys, "detect", files[0], REFUSALS[cause](town.pair.after), "--out", "out")
    assert cause in message and "bad." in message
    assert Path("out/change.tif").read_bytes() == (clean.folder / "change.tif").read_bytes()


def test_the_command_line_takes_gdal_names_as_typed(files, town):
    name = DELIVERIES["/vsizip"](town.pair.after)
    assert "//" in name and main(["detect", str(files[0]), name, "--out", "out"]) == 0
