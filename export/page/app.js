// The page: its controls, and what follows when one changes.
import { rgba } from "./generator.js";
import { modelOf } from "./models.js";
import { blank } from "./pictures.js";

const MOST_PIXELS = 25e6;
const LAYOUT = `
  <header><h1></h1><p id="about"></p></header>
  <main>
    <section id="controls">
      <label class="drop">Choose an ONNX file from ganforge export<input id="file" type="file" accept=".onnx"></label>
      <label class="drop" data-for="photo">Drop a picture here, or choose one<input id="photo" type="file" accept="image/*"></label>
      <label data-for="text">Text<textarea id="text" rows="2"></textarea></label>
      <label data-for="label">Class<select id="label"></select></label>
      <label data-for="seed">Seed<input id="seed" type="number" min="0" max="4294967295" value="0" required></label>
      <label data-for="position">Morph<input id="position" type="range" min="0" max="5" step="0.05" value="0"></label>
      <label data-for="brush">Brush size<input id="brush" type="range" min="2" max="80" value="16"></label>
      <label data-for="original"><input id="original" type="checkbox">Show the input</label>
      <div class="buttons">
        <button id="another" data-for="seed">Next seed</button>
        <button id="clear" data-for="brush">Clear mask</button>
        <button id="saveMask" data-for="brush">Save mask</button>
        <button id="save" data-for="seed original" disabled>Save picture</button>
      </div>
    </section>
    <section id="stage"><canvas id="picture" hidden></canvas><output id="note"></output><div id="chances" hidden></div></section>
  </main>
  <footer>The model runs in this browser. No picture leaves it.</footer>`;

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

async function fetched({ url, integrity }) {
  const response = await fetch(url, { integrity });
  if (!response.ok) throw new Error(response.statusText);
  return new Uint8Array(await response.arrayBuffer());
}

async function runtimeOf(parts) {
  try {
    const [script, wasmBinary] = await Promise.all(parts.map(fetched));
    const ort = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
    Object.assign(ort.env.wasm, { wasmBinary, numThreads: 1 });
    return ort;
  } catch {
    const cure = parts[0].integrity ? "Connect to the internet, or export the page with --runtime." : "Run `npm install`.";
    throw new Error(`ONNX Runtime could not be loaded, or failed its check. ${cure}`);
  }
}

async function photoOf(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser reads.`);
  });
  const { width, height } = bitmap;
  if (width * height > MOST_PIXELS) throw new Error(`${file.name} is over the limit of ${MOST_PIXELS / 1e6} million pixels.`);
  const context = element("canvas", { width, height }).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  return { width, height, channels: 4, data: context.getImageData(0, 0, width, height).data };
}

function drawnOn(canvas, { width, height, data }) {
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(new ImageData(data, width), 0, 0);
  return canvas;
}

const save = (canvas, download) =>
  canvas.toBlob((blob) => element("a", { download, href: URL.createObjectURL(blob) }).click());

// `runtime` says where onnxruntime-web's script and WebAssembly are. Without a model, the page asks for one.
export function start(runtime, embedded) {
  document.body.innerHTML = LAYOUT;
  const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((each) => [each.id, each]));
  const title = document.querySelector("h1"), loading = runtimeOf(runtime);
  let model, photo, mask, lastPoint, waiting = false, queue = Promise.resolve();

  function show({ picture, note, chances, fault = false }) {
    Object.assign(ui.note, { textContent: note, className: fault ? "fault" : "" });
    ui.picture.hidden = ui.save.disabled = !picture;
    if (picture) {
      drawnOn(ui.picture, picture).style.setProperty("--aspect", picture.width / picture.height);
      ui.picture.classList.toggle("small", picture.width <= 64 && !model.controls.includes("text"));
    }
    ui.chances.hidden = !chances;
    ui.chances.replaceChildren(...(chances ?? []).flatMap(([name, value]) => [
      element("span", { textContent: name }), element("progress", { value }), element("span", { textContent: `${(100 * value).toFixed(1)}%` }),
    ]));
  }

  // A session runs one call at a time.
  const inTurn = (work) => (queue = queue.then(work).catch((error) => show({ note: error.message ?? `${error}`, fault: true })));

  async function run() {
    waiting = false;
    if (!model) return;
    if (model.controls.includes("seed") && !ui.seed.validity.valid) throw new Error("A seed is a whole number from 0 to 4294967295.");
    if (model.controls.includes("photo") && !photo) return show({ note: "Choose a picture." });
    const [seed, position, label] = [ui.seed.valueAsNumber, ui.position.valueAsNumber, Math.max(ui.label.selectedIndex, 0)];
    show(await model.run({ seed, position, label, photo, mask, text: ui.text.value, original: ui.original.checked }));
  }
  const update = () => waiting || ((waiting = true), inTurn(run));

  function adopt(next, name) {
    model?.release();
    model = next;
    title.textContent = name;
    ui.about.textContent = model?.about ?? "";
    ui.label.replaceChildren(...(model?.classes ?? []).map((each) => new Option(each)));
    ui.picture.classList.toggle("brush", !!model?.controls.includes("brush"));
    for (const each of document.querySelectorAll("[data-for]")) {
      each.hidden = !each.dataset.for.split(" ").some((control) => model?.controls.includes(control));
    }
  }

  const openModel = (name, read) => inTurn(async () => {
    adopt(null, document.title); // a file that is refused must not leave the last one drawing
    show({ note: "Loading the model\u2026" });
    adopt(await modelOf(await loading, await read()), name);
    await run();
  });

  const openPhoto = (file) => file && inTurn(async () => {
    photo = null;
    photo = await photoOf(file);
    mask = blank(photo.width, photo.height, 1);
    await run();
  });

  // Marks the mask along the pointer's way, and shows the stroke until it is painted.
  function stroke(event) {
    const box = ui.picture.getBoundingClientRect(), scale = mask.width / box.width;
    const point = [(event.clientX - box.x) * scale, (event.clientY - box.y) * scale], from = lastPoint ?? point;
    const radius = Math.max((ui.brush.valueAsNumber * scale) / 2, 1), context = ui.picture.getContext("2d");
    const dabs = Math.ceil((2 * Math.hypot(point[0] - from[0], point[1] - from[1])) / radius) || 1;
    context.fillStyle = "#1f6fc9";
    for (let dab = 1; dab <= dabs; dab++) {
      const [x, y] = from.map((each, axis) => each + ((point[axis] - each) * dab) / dabs);
      for (let row = Math.max(Math.ceil(y - radius), 0); row < Math.min(y + radius, mask.height); row++) {
        const half = Math.sqrt(Math.max(radius ** 2 - (row - y) ** 2, 0));
        const [first, last] = [x - half, x + half].map((each) => Math.min(Math.max(Math.round(each), 0), mask.width));
        mask.data.fill(255, row * mask.width + first, row * mask.width + last);
        context.fillRect(first, row, last - first, 1);
      }
    }
    lastPoint = point;
  }

  ui.picture.onpointerdown = (event) => model.controls.includes("brush") && (ui.picture.setPointerCapture(event.pointerId), stroke(event));
  ui.picture.onpointermove = (event) => lastPoint && stroke(event);
  ui.picture.onlostpointercapture = () => lastPoint && ((lastPoint = null), update());
  ui.seed.oninput = ui.label.oninput = ui.position.oninput = ui.text.oninput = ui.original.oninput = update;
  ui.another.onclick = () => ((ui.seed.value = ((ui.seed.valueAsNumber >>> 0) + 1) >>> 0), update());
  ui.clear.onclick = () => (mask?.data.fill(0), update());
  ui.save.onclick = () => save(ui.picture, `${title.textContent}.png`);
  ui.saveMask.onclick = () => mask && save(drawnOn(element("canvas"), rgba(mask)), `${title.textContent}_mask.png`);
  ui.photo.onchange = () => openPhoto(ui.photo.files[0]);
  ui.file.onchange = ({ target: { files: [file] } }) => file && openModel(file.name, async () => new Uint8Array(await file.arrayBuffer()));
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (event.target === ui.file) return;
    event.preventDefault();
    if (model?.controls.includes("photo")) openPhoto(event.dataTransfer.files[0]);
  };

  ui.file.parentElement.hidden = !!embedded;
  adopt(null, document.title);
  if (embedded) openModel(document.title, () => fetched(embedded));
  else inTurn(async () => (await loading, show({ note: "Choose a model." })));
}
