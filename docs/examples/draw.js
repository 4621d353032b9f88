// node draw.js MODEL.onnx OUT.png [SEED [INDEX [LABEL]]]
import { readFileSync, writeFileSync } from "node:fs";
import { PNG } from "pngjs";
import { open } from "./generator.js";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // before the import, or it reports to Microsoft
const { default: ort } = await import("onnxruntime-node");

const [model, out, seed = 0, index = 0, label = 0] = process.argv.slice(2);
const generator = await open(ort, readFileSync(model));
const image = await generator.draw(Number(seed), Number(index), Number(label));
writeFileSync(out, PNG.sync.write(image), { flag: "wx" });
