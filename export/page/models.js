// What each kind of model makes of the page's controls: { picture, note } and, of a classifier, `chances`.
import { generatorOf, latent, metadata, rgba } from "./generator.js";
import { blank, fitted, paste, withChannels } from "./pictures.js";
import { write } from "./writing.js";

const MARGIN = 24; // pixels of surface that a painter sees around its mask
const MOST_PAINTED = 4e6; // pixels in that window

// Returns the model in an ONNX file: what it is, the controls that it reads, and `run` of their values.
export async function modelOf(ort, file) {
  const session = await ort.InferenceSession.create(file).catch(() => {
    throw new Error("This is not an ONNX file, or it is damaged.");
  });
  const facts = metadata(file);
  if (facts.ganforge_format !== "1") throw new Error("This file is not from `ganforge export`, or from a newer one.");
  const classes = JSON.parse(facts.classes), fitting = JSON.parse(facts.fitting ?? "{}");
  const [, height, width, channels] = session.inputMetadata[0].shape;
  const tensor = (each) => new ort.Tensor("uint8", new Uint8Array(each.data.buffer), [1, each.height, each.width, each.channels]);
  const prepared = (photo) => withChannels(photo, channels, fitting.background);
  const pictureOf = ({ data, dims }) => ({ data, height: dims[1], width: dims[2], channels: dims[3] });
  const named = (label) => (classes.length ? `, ${classes[label]}` : "");

  function generate() {
    const generator = generatorOf(ort, session, classes), writes = classes.length && fitting.fit === "ink";
    const controls = ["seed", "position", ...(classes.length ? ["label"] : []), ...(writes ? ["text"] : [])];
    const run = async ({ seed, position, label, text }) =>
      writes && text.trim()
        ? { picture: await write(generator, text, seed), note: `The hand of seed ${seed}` }
        : { picture: await generator.draw(seed, position, label), note: `Seed ${seed}, image ${position}${named(label)}` };
    return { about: writes ? "Writes by hand" : "Draws new pictures", controls, run };
  }

  async function translate({ photo, original }) {
    if (original) return { picture: photo, note: "The input" };
    const picture = rgba(pictureOf((await session.run({ image: tensor(prepared(photo)) })).output));
    return { picture, note: `The output, ${picture.width} x ${picture.height}` };
  }

  async function classify({ photo }) {
    if (fitting.fit === "ink" || fitting.resample !== "smooth") throw new Error("Use `ganforge classify` for this model.");
    const { probabilities } = await session.run({ image: tensor(fitted(prepared(photo), width, height, fitting)) });
    const chances = classes.map((name, at) => [name, probabilities.data[at]]).sort((a, b) => b[1] - a[1]).slice(0, 5);
    return { picture: photo, note: `Most like ${chances[0][0]}`, chances };
  }

  async function paint({ photo, mask, seed, label, original }) {
    let [left, top, right, bottom] = [photo.width, photo.height, 0, 0];
    for (let at = mask.data.indexOf(255); at >= 0; at = mask.data.indexOf(255, at + 1)) {
      const x = at % mask.width, y = (at - x) / mask.width;
      [left, top, right, bottom] = [Math.min(left, x), Math.min(top, y), Math.max(right, x + 1), y + 1];
    }
    if (original || !right) return { picture: photo, note: right ? "The input" : "Brush on the picture where a defect should be." };
    [left, top] = [Math.max(left - MARGIN, 0), Math.max(top - MARGIN, 0)];
    const size = [Math.min(right + MARGIN, photo.width) - left, Math.min(bottom + MARGIN, photo.height) - top];
    if (size[0] * size[1] > MOST_PAINTED) throw new Error("The mask is too large for a browser; use `ganforge paint`.");
    const cut = (whole) => paste(blank(...size, whole.channels), whole, -left, -top);
    const part = cut(photo), given = prepared(part), length = session.inputMetadata[2].shape[1];
    const { output } = await session.run({
      image: tensor(given), mask: tensor(cut(mask)),
      latent: new ort.Tensor("float32", latent(seed, 0, length), [1, length]),
      label: new ort.Tensor("int64", [BigInt(label)], [1]),
    });
    for (let at = 0; at < part.data.length; at++) { // as a change, a grey model's work suits a colour photo
      const from = (at >> 2) * channels + ((at % 4) % channels);
      if (at % 4 < 3) part.data[at] += output.data[from] - given.data[from];
    }
    return { picture: paste({ ...photo, data: photo.data.slice() }, part, left, top), note: `Seed ${seed}${named(label)}` };
  }

  const kind = new Map([
    ["generate", generate],
    ["colorize", () => ({ about: "Gives a photo colour", controls: ["photo", "original"], run: translate })],
    ["translate", () => ({ about: "Turns a picture into another", controls: ["photo", "original"], run: translate })],
    ["classify", () => ({ about: "Says what a picture shows", controls: ["photo"], run: classify })],
    ["paint", () => ({ about: "Paints defects", controls: ["photo", "brush", "label", "seed", "original"], run: paint })],
  ]).get(facts.task);
  if (!kind) throw new Error("This file is from a newer ganforge.");
  return { classes, release: () => session.release(), ...kind() };
}
