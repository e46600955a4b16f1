// The report's map. Places are in pixels of the scene, and `view.zoom` is screen pixels per metre.
const element = id => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const canvas = element("map");
const context = canvas.getContext("2d");
const [sceneWidth, sceneHeight] = data.size;
const view = { x: 0, y: 0, zoom: 1, swipe: 0.5, chosen: null };

const features = data.features.map(([id, type, area, confidence, dates, rings]) => {
  const path = new Path2D();
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (const ring of rings) {
    for (let index = 0; index < ring.length; index += 2) {
      const [x, y] = ring.slice(index, index + 2);
      index ? path.lineTo(x, y) : path.moveTo(x, y);
      box.splice(0, 4, Math.min(box[0], x), Math.min(box[1], y), Math.max(box[2], x), Math.max(box[3], y));
    }
    path.closePath();
  }
  return { id, type, area, confidence, dates, path, box };
});

// ---- Between the screen and the scene ----

const scales = () => data.metres.map(metres => metres * view.zoom);
const wholeZoom = () =>
  0.98 * Math.min(canvas.clientWidth / sceneWidth / data.metres[0], canvas.clientHeight / sceneHeight / data.metres[1]);

function toScene(left, top) {
  const [across, down] = scales();
  return [view.x + (left - canvas.clientWidth / 2) / across, view.y + (top - canvas.clientHeight / 2) / down];
}

function describePlace(x, y) {
  if (!data.degrees) return `column ${Math.round(x)}, row ${Math.round(y)}`;
  const last = data.degrees.length - 1;
  const [u, v] = [(x / sceneWidth) * last, (y / sceneHeight) * last];
  const [column, row] = [u, v].map(value => Math.min(last - 1, Math.max(0, Math.floor(value))));
  const mix = (first, second, share) => first.map((value, axis) => value + share * (second[axis] - value));
  const along = line => mix(data.degrees[line][column], data.degrees[line][column + 1], u - column);
  const [longitude, latitude] = mix(along(row), along(row + 1), v - row);
  return `${latitude.toFixed(5)}, ${(((longitude + 540) % 360) - 180).toFixed(5)}`;
}

// ---- Drawing ----

const pictures = new Map();
let drawPending = false;

function redraw() {
  if (!drawPending) requestAnimationFrame(draw);
  drawPending = true;
}

function drawPicture(address, ...place) {
  if (!pictures.has(address)) pictures.set(address, Object.assign(new Image(), { onload: redraw, src: address }));
  const picture = pictures.get(address);
  if (picture.complete) context.drawImage(picture, ...place);
}

function drawDate(date, [left, top, right, bottom]) {
  drawPicture(data.overviews[date], 0, 0, sceneWidth, sceneHeight);
  if (right - left > 16 * data.tile) return; // from this far, the overview will do
  for (let row = Math.floor(top / data.tile); row * data.tile < bottom; row++) {
    for (let column = Math.floor(left / data.tile); column * data.tile < right; column++) {
      const tile = data.tiles[`${column},${row}`];
      if (tile) drawPicture(tile[date], column * data.tile, row * data.tile);
    }
  }
}

function drawScale() {
  const longest = 120 / view.zoom;
  const power = 10 ** Math.floor(Math.log10(longest));
  const metres = [5, 2, 1].map(digit => digit * power).find(length => length <= longest);
  const bar = element("scale").firstElementChild;
  bar.style.width = `${metres * view.zoom}px`;
  bar.textContent = metres < 1000 ? `${metres} m` : `${metres / 1000} km`;
}

function draw() {
  drawPending = false;
  const [width, height, [across, down]] = [canvas.clientWidth, canvas.clientHeight, scales()];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const visible = [...toScene(0, 0), ...toScene(width, height)];
  context.scale(across * devicePixelRatio, down * devicePixelRatio);
  context.translate(-visible[0], -visible[1]);

  drawDate(element("right").selectedIndex, visible);
  if (data.dates.length > 1) {
    context.save();
    context.rect(visible[0], visible[1], (view.swipe * width) / across, height / down);
    context.clip();
    drawDate(element("left").selectedIndex, visible);
    context.restore();
  }
  if (data.unobserved) drawPicture(data.unobserved, 0, 0, sceneWidth, sceneHeight);
  for (const feature of element("outlines").checked ? features : []) {
    const [left, top, right, bottom] = feature.box;
    if (right < visible[0] || bottom < visible[1] || left > visible[2] || top > visible[3]) continue;
    context.lineWidth = (feature === view.chosen ? 4 : 2) / across;
    context.strokeStyle = data.colours[feature.type];
    context.stroke(feature.path);
  }
  element("swipe").style.left = `${100 * view.swipe}%`;
  element("swipe").ariaValueNow = Math.round(100 * view.swipe);
  drawScale();
}

// ---- Moving ----

function goTo(x, y, zoom) {
  view.x = Math.min(sceneWidth, Math.max(0, x));
  view.y = Math.min(sceneHeight, Math.max(0, y));
  view.zoom = Math.min(Math.max(zoom, wholeZoom() / 2), Math.max(wholeZoom(), 16 / data.metres[0]));
  element("place").textContent = describePlace(view.x, view.y);
  redraw();
}

const showWhole = () => goTo(sceneWidth / 2, sceneHeight / 2, wholeZoom());
const pan = (right, down) => goTo(view.x + right / scales()[0], view.y + down / scales()[1], view.zoom);

function zoomAt(factor, left = canvas.clientWidth / 2, top = canvas.clientHeight / 2) {
  const anchor = toScene(left, top);
  goTo(view.x, view.y, view.zoom * factor);
  const moved = toScene(left, top);
  goTo(view.x + anchor[0] - moved[0], view.y + anchor[1] - moved[1], view.zoom);
}

const fingers = new Map();
let travelled = 0;
canvas.onpointerdown = event => {
  canvas.setPointerCapture(event.pointerId);
  fingers.set(event.pointerId, [event.offsetX, event.offsetY]);
  travelled = 0;
};
canvas.onpointerup = canvas.onpointercancel = event => fingers.delete(event.pointerId);
canvas.onpointermove = event => {
  const now = [event.offsetX, event.offsetY];
  const before = fingers.get(event.pointerId);
  if (before) {
    fingers.set(event.pointerId, now);
    travelled += Math.hypot(now[0] - before[0], now[1] - before[1]);
    const other = [...fingers.values()].find(finger => finger !== now);
    const distance = point => Math.max(1, Math.hypot(point[0] - other[0], point[1] - other[1]));
    other ? zoomAt(distance(now) / distance(before), ...other) : pan(before[0] - now[0], before[1] - now[1]);
  }
  element("place").textContent = describePlace(...toScene(...now));
};
canvas.onwheel = event => {
  event.preventDefault();
  zoomAt(Math.exp(-Math.max(-200, Math.min(200, event.deltaY)) / 300), event.offsetX, event.offsetY);
};
canvas.onkeydown = event => {
  const steps = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] };
  if (event.key in steps) pan(...steps[event.key]);
  if (["+", "=", "-"].includes(event.key)) zoomAt(event.key === "-" ? 0.5 : 2);
};
canvas.onclick = event => {
  const [x, y] = toScene(event.offsetX, event.offsetY);
  const hit = features.find(({ box }) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3]);
  if (hit && travelled < 5) choose(hit);
};

function swipeTo(share) {
  view.swipe = Math.min(1, Math.max(0, share));
  redraw();
}
const swipe = element("swipe");
swipe.onpointerdown = event => swipe.setPointerCapture(event.pointerId);
swipe.onpointermove = event => swipe.hasPointerCapture(event.pointerId) && swipeTo(event.clientX / canvas.clientWidth);
swipe.onkeydown = event => swipeTo(view.swipe + ({ ArrowLeft: -0.05, ArrowRight: 0.05 }[event.key] ?? 0));

// ---- The list ----

let rowsShown = 200;

function choose(feature) {
  const [left, top, right, bottom] = feature.box;
  const metres = Math.max(70, 2 * (right - left) * data.metres[0], 2 * (bottom - top) * data.metres[1]);
  const centre = [(left + right) / 2, (top + bottom) / 2];
  view.chosen = feature;
  goTo(...centre, Math.min(canvas.clientWidth, canvas.clientHeight) / metres);
  element("chosen").textContent = `${feature.id}: ${feature.type}, ${feature.area} m². ${feature.dates}`;
  for (const row of element("rows").children) row.ariaSelected = row.feature === feature;
}

function fillList() {
  element("rows").replaceChildren();
  for (const feature of features.slice(0, rowsShown)) {
    const row = Object.assign(element("rows").insertRow(), { feature, tabIndex: 0, onclick: () => choose(feature) });
    row.onkeydown = event => event.key === "Enter" && choose(feature);
    row.style.borderColor = data.colours[feature.type];
    const cells = [feature.type, Math.round(feature.area).toLocaleString("en"), feature.confidence < 0 ? "" : feature.confidence.toFixed(2)];
    for (const text of data.dates.length > 2 ? [...cells, feature.dates] : cells) row.insertCell().textContent = text;
  }
  element("more").hidden = rowsShown >= features.length;
  element("more").textContent = `Show more of the ${features.length.toLocaleString("en")} rows`;
}

for (const heading of document.querySelectorAll("th")) {
  heading.onclick = () => {
    const [key, sign] = [heading.dataset.key, heading.ariaSort === "descending" ? 1 : -1];
    document.querySelectorAll("th").forEach(other => other.removeAttribute("aria-sort"));
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    features.sort((first, second) => sign * ((first[key] > second[key]) - (first[key] < second[key])));
    fillList();
  };
}

element("more").onclick = () => {
  rowsShown *= 4;
  fillList();
};
element("zoom-in").onclick = () => zoomAt(2);
element("zoom-out").onclick = () => zoomAt(0.5);
element("whole").onclick = showWhole;
element("left").onchange = element("right").onchange = element("outlines").onchange = window.onresize = redraw;
element("right").selectedIndex = data.dates.length - 1;
swipe.hidden = element("left").hidden = data.dates.length === 1;
fillList();
showWhole();
