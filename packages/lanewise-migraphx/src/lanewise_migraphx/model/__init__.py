"""An ONNX file: its identity, its graph, and the shapes and values of its inputs."""
