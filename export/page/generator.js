// An exported generator, on onnxruntime-node or onnxruntime-web.

function mix(x) { // MurmurHash3's finaliser, modulo 2^32
  x = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
  x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
  return (x ^ (x >>> 16)) >>> 0;
}

// That of image `index` in `ganforge sample --seed seed`.
export function latent(seed, index, size) {
  const image = mix(mix(seed + 0x9e3779b9) + index);
  const u = (k) => (mix(image ^ mix(k + 0x9e3779b9)) + 0.5) / 2 ** 32;
  return Float32Array.from({ length: size }, (_, j) =>
    Math.sqrt(-2 * Math.log(u(2 * j))) * Math.cos(2 * Math.PI * u(2 * j + 1)));
}

// ONNX Runtime's JavaScript API does not give the file's metadata, which is field 14 of its protobuf.
export function metadata(file) {
  function* fields(bytes) {
    let at = 0;
    const number = (scale = 1) => (bytes[at] & 127) * scale + (bytes[at++] > 127 ? number(scale * 128) : 0);
    while (at < bytes.length) {
      const tag = number(), value = number();
      if ((tag & 7) === 2) yield [tag >> 3, bytes.subarray(at, (at += value))];
    }
  }
  const entries = [...fields(file)].filter(([field]) => field === 14);
  const texts = ([, entry]) => [...fields(entry)].map(([, text]) => new TextDecoder().decode(text));
  return Object.fromEntries(entries.map(texts));
}

// Returns a picture of 1, 3 or 4 channels as RGBA.
export function rgba({ width, height, channels, data }) {
  const out = new Uint8ClampedArray(4 * width * height);
  for (let i = 0; i < out.length; i++) {
    out[i] = i % 4 === 3 && channels < 4 ? 255 : data[(i >> 2) * channels + (i % 4) % channels];
  }
  return { width, height, channels: 4, data: out };
}

export function generatorOf(ort, session, classes) {
  const size = session.inputMetadata[0].shape[1];

  async function render(noise, label) {
    const inputs = { latent: new ort.Tensor("float32", noise, [1, size]) };
    if (classes.length) inputs.label = new ort.Tensor("int64", [BigInt(label)], [1]);
    const { data, dims: [, height, width, channels] } = (await session.run(inputs)).image;
    return { width, height, channels, data };
  }

  // A position between two indices blends their latents along a quarter circle, which keeps the variance.
  async function draw(seed, position = 0, label = 0) {
    const index = Math.floor(position), angle = ((position - index) * Math.PI) / 2;
    const next = latent(seed, index + 1, size);
    const noise = latent(seed, index, size).map((z, j) => z * Math.cos(angle) + next[j] * Math.sin(angle));
    return rgba(await render(noise, label));
  }
  return { classes, size, render, draw };
}

export async function open(ort, file) {
  const session = await ort.InferenceSession.create(file);
  const { task, classes } = metadata(file);
  if (task !== "generate") throw new Error("this file is not a generator from `ganforge export`");
  return generatorOf(ort, session, JSON.parse(classes));
}
