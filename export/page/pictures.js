// Pictures are { width, height, channels, data }. They are prepared here as Pillow prepared those of training.

export const blank = (width, height, channels, level = 0) =>
  ({ width, height, channels, data: new Uint8ClampedArray(width * height * channels).fill(level) });

// Returns RGBA as grey, colour or RGBA. Without alpha, the level `background` lies behind it.
export function withChannels({ width, height, data }, channels, background) {
  const out = blank(width, height, channels);
  const level = (at, c) => Math.round(background + ((data[at + c] - background) * data[at + 3]) / 255);
  for (let pixel = 0, at = 0; at < data.length; pixel++, at += 4) {
    if (channels === 1) out.data[pixel] = (level(at, 0) * 19595 + level(at, 1) * 38470 + level(at, 2) * 7471 + 32768) >> 16;
    else for (let c = 0; c < channels; c++) out.data[pixel * channels + c] = channels === 4 ? data[at + c] : level(at, c);
  }
  return out;
}

// Copies `part` into `whole` at this corner, which may lie outside it. Returns `whole`.
export function paste(whole, part, left, top) {
  const first = Math.max(-left, 0), last = Math.min(part.width, whole.width - left), { channels } = whole;
  for (let y = Math.max(-top, 0); y < Math.min(part.height, whole.height - top); y++) {
    const row = part.data.subarray((y * part.width + first) * channels, (y * part.width + last) * channels);
    whole.data.set(row, ((y + top) * whole.width + left + first) * channels);
  }
  return whole;
}

function cubic(x) {
  x = Math.abs(x);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// Resamples the columns from `start` to `end`, and turns the result on its side for the next pass.
function resampled({ width, height, channels, data }, length, start, end) {
  const out = blank(height, length, channels), scale = (end - start) / length, reach = Math.max(scale, 1);
  for (let x = 0; x < length; x++) {
    const centre = start + (x + 0.5) * scale, first = Math.max(Math.floor(centre - 2 * reach), 0);
    const count = Math.min(Math.ceil(centre + 2 * reach), width) - first;
    const weights = Array.from({ length: count }, (_, i) => cubic((first + i + 0.5 - centre) / reach));
    const total = weights.reduce((a, b) => a + b);
    for (let y = 0; y < height; y++) for (let c = 0; c < channels; c++) {
      let sum = 0;
      for (let i = 0; i < count; i++) sum += weights[i] * data[(y * width + first + i) * channels + c];
      out.data[(x * height + y) * channels + c] = sum / total;
    }
  }
  return out;
}

// Returns the picture at another size, less these margins, by an antialiased bicubic filter.
export const resized = (picture, width, height, across = 0, down = 0) =>
  resampled(resampled(picture, width, across, picture.width - across), height, down, picture.height - down);

export function fitted(picture, width, height, { fit, background }) {
  const { width: w, height: h, channels } = picture;
  if (fit === "stretch") return resized(picture, width, height);
  if (fit === "pad") {
    const scale = Math.min(width / w, height / h);
    const inner = resized(picture, ...[w, h].map((side) => Math.max(Math.round(side * scale), 1)));
    const whole = blank(width, height, channels, channels === 4 ? 0 : background);
    return paste(whole, inner, (width - inner.width) >> 1, (height - inner.height) >> 1);
  }
  const scale = Math.min(w / width, h / height);
  if (scale === 1) return paste(blank(width, height, channels), picture, -((w - width + 1) >> 1), -((h - height + 1) >> 1));
  return resized(picture, width, height, (w - width * scale) / 2, (h - height * scale) / 2);
}
