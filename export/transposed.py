"""Exact rewrites of ConvTranspose, as operators that runtimes do better."""

import itertools

import numpy as np
import onnx

from ganforge.export.editing import Editor, attributes


def _plain(editor: Editor, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray] | None:
    """The filter, [inputs, outputs, H, W], and the bias of a 2D ConvTranspose with no groups or dilation."""
    if node.op_type != "ConvTranspose" or not editor.weights.keys() >= set(node.input[1:]):
        return None
    given, (weight, *bias) = attributes(node), (editor.weights[name] for name in node.input[1:])
    if given["group"] != 1 or given["dilations"] != [1, 1]:
        return None
    return weight, bias[0] if bias else np.zeros(weight.shape[1], weight.dtype)


def as_product(editor: Editor, node: onnx.NodeProto) -> None:
    """On a single pixel it is a matrix product, whose weights a runtime lays out once, not in each call."""
    found = _plain(editor, node)
    if found and editor.shapes.get(node.input[0], [])[2:] == [1, 1]:
        (weight, bias), given = found, attributes(node)
        if not any(given["pads"] + given["output_padding"]):
            matrix, biases = weight.reshape(len(weight), -1), bias.repeat(weight[0, 0].size)
            rows = editor.add("Gemm", editor.add("Flatten", node.input[0]), matrix, biases)
            editor.add("Reshape", rows, np.array([-1, *weight.shape[1:]], np.int64), output=node.output[0])


def as_phases(editor: Editor, node: onnx.NodeProto, narrowest: int) -> None:
    """One plain convolution for each place in a stride x stride cell. Only those have a fast integer form."""
    if not (found := _plain(editor, node)):
        return
    (weight, bias), given = found, attributes(node)
    square = (weight.shape[2:], given["strides"], given["pads"], given["output_padding"])
    (k, stride, pad, extra), alike = (each[0] for each in square), all(len({*each}) == 1 for each in square)
    if not alike or k - 2 * pad + extra != stride or min(weight.shape[:2]) < narrowest:
        return
    taps = [range((place + pad) % stride, k, stride)[::-1] for place in range(stride)]
    if not all(each and each[-1] <= place + pad <= each[0] for place, each in enumerate(taps)):
        return
    # A ReLU moves up beside each convolution, so that no level is spent on values that it would drop.
    readers = editor.readers.get(node.output[0], [])
    relu = [reader.op_type for reader in readers] == ["Relu"]
    phases = []
    for (y, rows), (x, columns) in itertools.product(enumerate(taps), repeat=2):
        pads = [rows[0] - y - pad, columns[0] - x - pad, y + pad - rows[-1], x + pad - columns[-1]]
        filters = weight[:, :, rows][:, :, :, columns].swapaxes(0, 1)
        phase = editor.add("Conv", node.input[0], filters, bias, pads=[each // stride for each in pads])
        phases.append(editor.add("Relu", phase) if relu else phase)
    cells, output = editor.add("Concat", *phases, axis=1), (readers[0] if relu else node).output[0]
    editor.add("DepthToSpace", cells, blocksize=stride, output=output)
