"""Train a convolutional GAN on your own images and ship it as one ONNX file."""
