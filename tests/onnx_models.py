"""Small ONNX models, written in the standard's own text format, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

IMAGES = np.random.default_rng(0).random((16, 3, 8, 8), np.float32)


def build(text, opset=13, seed=0, **shapes):
    """A model from its signature and body, with random weights of the given shapes."""
    imports = f'["": {opset}, "custom": 1]' if "custom." in text else f'["": {opset}]'
    proto = onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> graph {text}")
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weight = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), name))
    return proto


def convnet(activation="Relu", batch=1, seed=0):
    """As exporters write it: the batch size is in a reshape too."""
    text = f"""(float[{batch}, 3, 8, 8] x) => (float[{batch}, 4] y)
        <int64[2] flat = {{{batch}, -1}}, float half = {{0.5}}> {{
        centred = Sub(x, half)
        convolved = Conv<pads = [1, 1, 1, 1]>(centred, kernel)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(convolved)
        shifted = Sub(pooled, half)
        hidden = {activation}(shifted)
        features = Reshape(hidden, flat)
        y = Gemm<transB = 1>(features, dense)
    }}"""
    return build(text, seed=seed, kernel=(6, 3, 3, 3), dense=(4, 96))


def runtime_scores(proto, x, batch=1):
    """What onnxruntime gives, operator by operator as the standard defines them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    batches = np.asarray(x).reshape(-1, batch, *x.shape[1:])
    scores = np.array([session.run(["y"], {"x": rows})[0] for rows in batches])
    return scores.reshape(len(x), -1)
