// Text as a picture, as `ganforge write` makes it.
import { latent, rgba } from "./generator.js";
import { blank, paste, resized } from "./pictures.js";

const JITTER = 0.3; // radians from the handwriting's latent, for a character's later appearances
const MOST_CELLS = 2000;
// Training enlarges every mark to fill its cell. These go back to a third of it: [across, down], in thirds.
const MARKS = new Map([
  ...[...",.\u3001\u3002\uff0c\uff0e"].map((mark) => [mark, [0, 2]]),
  ...[..."'\"\u2018\u2019\u201c\u201d"].map((mark) => [mark, [1, 0]]),
]);

function cellsOf(text, classes) {
  const known = new Set(classes), plain = (each) => (known.has(each) ? each : each.normalize("NFKC"));
  const split = (word) => (known.has(word) ? [word] : [...word.replace(/\p{Cf}/gu, "")].map(plain));
  const lines = text.normalize("NFC").replace(/^\n+|\n+$/g, "").split("\n");
  const cells = lines.map((line) => (line.match(/\s|\S+/gu) ?? []).flatMap(split));
  const unknown = new Set(cells.flat().filter((each) => each.trim() && !known.has(each)));
  if (unknown.size) throw new Error(`This model cannot write ${[...unknown].slice(0, 20).join(" ")}`);
  return cells;
}

export async function write(generator, text, seed) {
  const lines = cellsOf(text, generator.classes), columns = Math.max(...lines.map((line) => line.length));
  if (lines.length * columns > MOST_CELLS) throw new Error("That is too much text for one picture.");
  const hand = latent(seed, 0, generator.size), seen = new Map(), glyphs = [];
  for (const [y, line] of lines.entries()) for (const [x, name] of line.entries()) {
    if (!name.trim()) continue;
    const repeat = seen.get(name) ?? 0, other = latent(seed, repeat, generator.size);
    const noise = repeat ? hand.map((z, j) => z * Math.cos(JITTER) + other[j] * Math.sin(JITTER)) : hand;
    seen.set(name, repeat + 1);
    glyphs.push({ x, y, name, ...rgba(await generator.render(noise, generator.classes.indexOf(name))) });
  }
  if (!glyphs.length) throw new Error("The text has no characters to write.");
  const { width, height } = glyphs[0], sheet = blank(columns * width, lines.length * height, 4);
  const paper = [0, 1, 2, 3].map((c) => { // the median along their top edges
    const levels = Uint8Array.from(glyphs.flatMap(({ data }) => Array.from({ length: width }, (_, x) => data[4 * x + c]))).sort();
    return (levels[(levels.length - 1) >> 1] + levels[levels.length >> 1]) >> 1;
  });
  sheet.data.forEach((_, at) => (sheet.data[at] = paper[at % 4]));
  for (const glyph of glyphs) {
    const [w, h] = [width, height].map((side) => Math.floor(side / 3)), place = MARKS.get(glyph.name);
    const [across, down] = place ?? [0, 0];
    paste(sheet, place ? resized(glyph, w, h) : glyph, glyph.x * width + across * w, glyph.y * height + down * h);
  }
  return sheet;
}
